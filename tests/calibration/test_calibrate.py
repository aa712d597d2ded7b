import copy
import gc
import json
import weakref

import pytest
import torch
from torch import nn

import qcompile
from qcompile import numerics
from qcompile.algorithms.statistics import Statistics
from qcompile.calibration import observer
from qcompile.weights import calibrations
from tests.support import WIDTH, Layers, SwiGLU, compiled, schemes, tiny_llama
from tests.test_plan import Stack

INT4 = {"weights": "int4"}


def rows(count=512):
    mixing = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 16) @ mixing / 4 + torch.randn(count, WIDTH) / 8


def logical(model):
    """Each calibrated matrix as its codes stand for it."""
    found = {
        name: list(calibrations._by_weight.get(weight, {}).values())
        for name, weight in model.named_parameters()
    }
    cpu = torch.device("cpu")
    return {n: numerics.dequantize_weight(c[0].codes.on(cpu)) for n, c in found.items() if c and c[0].codes}


def assert_same(these, those):
    assert these.keys() == those.keys() and these
    assert all(these[name].equal(those[name]) for name in these)


def test_the_compiled_model_follows_each_calibration_and_the_weights_stay():
    model, x = SwiGLU(), rows(64)
    before, run = copy.deepcopy(model.state_dict()), compiled(model, **INT4)
    exact = model(x)
    without = (run(x) - exact).norm()
    options = qcompile.calibrate(run, (rows() for _ in range(3)), INT4)
    assert options == INT4 and options is not INT4
    first = run(x)
    assert (first - exact).norm() < 0.5 * without
    assert compiled(model)(x).equal(first), "with no options, the layers keep their scheme"
    qcompile.calibrate(model, [rows()], INT4)
    assert not run(x).equal(first)
    assert_same(model.state_dict(), before)


def test_the_report_gives_measured_errors_worst_first():
    model, x = Layers(lambda m, x: (m.a(x), m.b(x), m.c(x))), rows(200)
    options = {**INT4, "rules": {"a": {"weights": "int8"}}, "exclude": ["c"]}
    qcompile.calibrate(model, [x], options)
    report = qcompile.report(model)
    assert [(layer.name, layer.algorithm) for layer in report.layers[:3]] == [
        ("b", "awq+gptq"),
        ("a", "smoothquant+gptq"),
        ("matrix", None),
    ]
    assert f"{report.layers[0].error:.2%}" in str(report) and json.dumps(report.to_dict())
    _, b, c = compiled(model)(x)
    assert (b - model.b(x)).norm() / model.b(x).norm() == pytest.approx(report.layers[0].error, rel=0.01)
    torch.testing.assert_close(c, model.c(x))
    assert schemes(model)["c"] is None


def test_excluding_one_sibling_afterwards_needs_no_new_calibration():
    model, x = Layers(lambda m, x: (m.a(x), m.b(x))), rows(5)
    options = qcompile.calibrate(model, [rows()], INT4)
    both, one = compiled(model, **options)(x), compiled(model, **options, exclude=["a"])(x)
    assert one[1].equal(both[1])
    torch.testing.assert_close(one[0], model.a(x))


CHANGES = {
    "one value": lambda m: m.weight.data[3, 4].add_(1e-3),
    "assigned": lambda m: m.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict(), assign=True),
    "rows swapped": lambda m: m.weight.copy_(m.weight.flip(0)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_are_refused_until_they_are_restored(change):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH)), rows(5)
    state = copy.deepcopy(model.state_dict())
    run = compiled(model, **qcompile.calibrate(model, [rows()], INT4))
    expected = run(x)
    change(model[0])
    for _ in range(2):
        with pytest.raises(Exception, match="weight of '0' has changed since it was calibrated"):
            run(x)
    model.load_state_dict(state, assign=True)
    assert run(x).equal(expected)


def test_a_dtype_that_keeps_the_values_keeps_the_calibration():
    model = nn.Linear(WIDTH, WIDTH).bfloat16()
    qcompile.calibrate(model, [rows().bfloat16()], INT4)
    compiled(model.float())(rows(5))
    assert qcompile.report(model).layers[0].algorithm == "awq+gptq"


@pytest.mark.parametrize("options", [{"algorithm": "gptq"}, {"mode": "static"}], ids=str)
def test_what_needs_calibration_says_so(options):
    with pytest.raises(Exception, match=r"'gate' is not calibrated.*call qcompile\.calibrate"):
        compiled(SwiGLU(), **options)(rows(5))


def test_a_conflicting_option_is_an_error():
    model = SwiGLU()
    qcompile.calibrate(model, [rows()], {**INT4, "algorithm": "awq"})
    for option in ({"weights": "int8"}, {"group_size": 64}, {"algorithm": "rtn"}, {"mode": "weight_only"}):
        ((key, value),) = option.items()
        with pytest.raises(
            Exception, match=f"int4/g32 x int8/g128 by awq, which {key}={value!r} contradicts"
        ):
            compiled(model, **option)(rows(5))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "batches is empty"),
        ([torch.empty(0, WIDTH)], "batches is empty"),
        (torch.ones(4, WIDTH), r"pass \[batch\]"),
        (["some text"], "batch 0 is a str"),
        ([torch.ones(4, WIDTH), torch.full((4, WIDTH), torch.nan)], "batch 1 holds NaN"),
        ([torch.full((4, WIDTH), torch.inf)], "inputs of 'gate' hold NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_batches_are_refused_and_the_last_calibration_stands(batches, message):
    model = SwiGLU()
    qcompile.calibrate(model, [rows(64)], {"algorithm": "gptq"})
    before = logical(model)
    with pytest.raises((ValueError, TypeError), match=message):
        qcompile.calibrate(model, batches, INT4)
    assert_same(logical(model), before)


def test_a_weight_with_nan_is_named_and_not_its_sibling():
    model = SwiGLU()
    model.up.weight[1, 2] = torch.nan
    for attempt in (
        lambda: qcompile.calibrate(model, [rows()], INT4),
        lambda: compiled(model, **INT4)(rows()),
    ):
        with pytest.raises(Exception, match="weight of 'up' holds NaN"):
            attempt()


def test_a_model_with_nothing_to_quantize_is_refused():
    with pytest.raises(ValueError, match="reached no layer"):
        qcompile.calibrate(nn.Linear(8, 8), [torch.ones(2, 8)])


def test_training_state_is_neither_used_nor_changed():
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH))
    x, twin = rows(), copy.deepcopy(model).eval()
    with torch.enable_grad():
        for each in (model, twin):
            qcompile.calibrate(each, [x], INT4)
    assert model[1].training and not twin[1].training and not model[0].running_mean.any()
    assert_same(logical(model), logical(twin))


def test_a_small_budget_takes_more_passes_for_the_same_codes(monkeypatch):
    model, batches = tiny_llama(layers=3), [torch.randint(500, (2, 40)) for _ in range(2)]
    qcompile.calibrate(model, batches, INT4)
    in_one_pass = logical(model)

    alive, most, additions, add = weakref.WeakSet(), [], [], Statistics.add

    def counting(statistics, x):
        alive.add(statistics)
        most.append(len(alive))
        add(statistics, x)

    monkeypatch.setattr(observer, "SMALLEST_BUDGET", 0)
    monkeypatch.setattr(Statistics, "add", counting)
    monkeypatch.setattr(observer.Observer, "_group_of", _noting(observer.Observer._group_of, additions))
    qcompile.calibrate(model, batches, INT4)
    assert_same(logical(model), in_one_pass)
    passes = additions[-1]
    assert max(most) < 8 and passes > 2
    assert additions.count(2) < additions.count(1), "later passes stop early"


def test_stopping_early_leaves_no_mode_switched_on(monkeypatch):
    blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(10)))

    def forward(m, x):
        with torch.autocast("cpu"):
            return m.blocks(x)

    model = Layers(forward)
    model.blocks = blocks
    monkeypatch.setattr(observer, "SMALLEST_BUDGET", 0)
    qcompile.calibrate(model, [rows(64)], {"algorithm": "gptq"})
    assert len(logical(model)) == 10 and not torch.is_autocast_enabled("cpu")


def _noting(method, passes):
    return lambda self, layers: passes.append(self.passes) or method(self, layers)


def test_blocks_that_share_a_graph_and_were_compiled_in_place():
    model, x = Stack(), rows(64)
    for block in model.blocks:
        block.compile(backend="qcompile", options={"algorithm": "gptq"})
    qcompile.calibrate(model, [x], {"algorithm": "gptq"})
    assert len(logical(model)) == 12
    model(x)
    assert {(layer.algorithm, bool(layer.kernels)) for layer in qcompile.report(model).layers} == {
        ("gptq", True)
    }


def test_a_weight_in_two_groups_and_two_orientations():
    def forward(m, x):
        first = m.a(x) * m.b(x)
        return m.b(first) + m.c(first), x @ m.a.weight

    model, x = Layers(forward), rows(64)
    options = qcompile.calibrate(model, [rows()], {"algorithm": "awq"})
    assert len({calibrations.of(model.a.weight, t) for t in (False, True)} - {None}) == 2
    for actual, exact in zip(compiled(model, **options)(x), model(x), strict=True):
        assert 0 < (actual - exact).norm() < 0.03 * exact.norm()


def test_the_calibration_dies_with_the_model():
    model = SwiGLU()
    qcompile.calibrate(model, [rows(64)], INT4)
    references = [weakref.ref(kept) for kept in (model.up.weight, calibrations.of(model.up.weight, False))]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_padding_does_not_count():
    model, tokens = tiny_llama(layers=1), torch.randint(500, (3, 30))
    mask = torch.ones_like(tokens)
    mask[0, :11], mask[1, 20:], mask[2] = 0, 0, 0
    qcompile.calibrate(model, [tokens[:1, 11:], tokens[1:2, :20]], INT4)
    expected = logical(model)
    qcompile.calibrate(model, [{"input_ids": tokens, "attention_mask": mask, "use_cache": False}], INT4)
    for name, matrix in logical(model).items():
        assert (matrix != expected[name]).float().mean() < 0.02
