import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo keeps eight variants of a function, and then runs it in float without failing."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    with torch.no_grad(), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def pytest_collection_finish():
    """Spares the garbage collector from walking all that torch and transformers define, over and over."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
