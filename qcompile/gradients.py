"""qcompile is for inference. Its results refuse `backward()` rather than lose gradients silently."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from qcompile import ir
from qcompile._torch import dynamo

_REFUSAL = "qcompile is for inference and computes no gradients; call backward() on the uncompiled model."


def refuse_gradients_within(graph: Graph) -> None:
    """Compiled without gradients, `torch.func.grad` would give zeros."""
    if any(map(dynamo.takes_gradients, graph.nodes)):
        raise RuntimeError(
            "qcompile is for inference and computes no gradients, but this model calls torch.func's grad, "
            "vjp or jacrev; put that call in a function under @torch.compiler.disable."
        )


class _NoBackward(torch.autograd.Function):
    """Ties `result` to a tensor that needs gradients, in place, so that it stays the tensor it was."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(_REFUSAL)


def refusing_backward(graph: Graph, inputs: Sequence[Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `run`, which computes Dynamo's `graph` without gradients, if grad mode matters to that graph."""

    def needs_grad(node: Any) -> bool:
        return isinstance(ir.value(node), Tensor) and ir.value(node).requires_grad

    placeholders = list(graph.find_nodes(op="placeholder"))
    sources = [index for index, tensor in enumerate(inputs) if getattr(tensor, "requires_grad", False)]
    outputs = [index for index, node in enumerate(graph.output_node().args[0]) if needs_grad(node)]  # type: ignore[arg-type]
    # An input such as a cache comes to need gradients when the graph writes into it.
    written = ir.written_storages(graph.nodes)
    filled = [
        index
        for index, node in enumerate(placeholders)
        if needs_grad(node) and ir.value(node).grad_fn is not None and ir.storages(node) & written
    ]
    modes = [torch.is_grad_enabled(), *(node.args[0] for node in graph.nodes if dynamo.sets_grad_mode(node))]
    if not any(modes):
        return run

    def call(*arguments: Any) -> Any:
        with torch.no_grad():
            results = list(run(*arguments))
        with torch.enable_grad():
            root = torch.zeros((), requires_grad=True)
            tie = _NoBackward.apply(torch.zeros(()), root, *(arguments[index] for index in sources))
            for index in outputs:
                # `data` is the same memory with a version counter of its own: nothing was really written.
                results[index] = _NoBackward.apply(results[index].data, tie)
            for index in filled:
                _NoBackward.apply(arguments[index], tie)
        torch.set_grad_enabled(modes[-1])
        return results

    return call
