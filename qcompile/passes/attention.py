"""Folds each attention, and the reading of its keys and values, into an `attend` node."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from qcompile import ir
from qcompile.attention import attend
from qcompile.kernels.target import Target
from qcompile.patterns import Attention, match_attention


def fuse_attention(graph: Graph, target_for: Callable[[torch.device], Target]) -> None:
    epochs = ir.epochs(graph)
    unused: list[Node] = []
    for node in list(graph.nodes):
        found = match_attention(node, lambda read, node=node: epochs.get(read) == epochs[node])  # type: ignore[misc]
        if found is None or ir.value(node).device.type not in ("cpu", "cuda"):
            continue
        queries, keys, values = map(ir.value, found.tensors[:3])
        is_dense = found.tokens is None and ir.is_contiguous(keys) and ir.is_contiguous(values)
        tokens = queries.shape[2] if isinstance(queries.shape[2], int) else None
        if kernel := target_for(queries.device).attention_kernel(found.spec, tokens, is_dense):
            with graph.inserting_before(node):
                fused = ir.call(graph, attend, _inputs(graph, found), found.spec.key)
                result = ir.call(graph, operator.getitem, fused, 0)
                if not found.spec.heads_first:
                    result = ir.call(graph, torch.transpose, result, 1, 2)
            fused.meta["kernel"] = kernel
            node.replace_all_uses_with(ir.take_over(result, node))
            unused += [node, *found.reads]
    ir.erase_unused(graph, unused)


def _inputs(graph: Graph, found: Attention) -> list[Node]:
    """All with four dimensions."""
    inputs = []
    for name, tensor in zip(dict(found.spec.dtypes), found.tensors, strict=True):
        index: tuple[Any, ...] = (None,) * (4 - ir.value(tensor).dim())
        if found.tokens and name not in ("queries", "mask"):
            index = slice(None), slice(None), found.tokens
        inputs.append(ir.call(graph, operator.getitem, tensor, index) if index else tensor)
    return inputs
