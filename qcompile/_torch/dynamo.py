"""Dynamo: the graphs that it hands over, its guards, and the frames around a compiled call."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import SymInt, Tensor, nn
from torch._dynamo import config, eval_frame, utils
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

_MODULE_ATTRIBUTES = ("_param_name_to_source", "_source_to_user_stacks")


def copy_graph(graph: Graph, *, keep_values: bool = True) -> Graph:
    """Dynamo reads its own graph again after the backend returns, so we work on a copy."""
    copy = Graph()
    copies: dict[Node, Node] = {}
    copy.output(copy.graph_copy(graph, copies))
    for node, new in copies.items():
        if not keep_values:
            new.meta, new.type = {}, None
        elif node.op == "placeholder":
            new.meta.pop("grapharg", None)  # its weak reference would make `Module.to` fail on a subclass
            new._dynamo_source = getattr(node, "_dynamo_source", None)  # type: ignore[attr-defined]
    return copy


def checkpointed_graph(node: Node, module: GraphModule) -> Graph | None:
    """If the node is a call of `torch.utils.checkpoint`, a copy of what it runs on its other arguments."""
    if node.op != "call_function" or getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    body: Any = node.args[0]
    graph = copy_graph(attrgetter(body.target)(module).graph)
    for attribute in graph.find_nodes(op="get_attr"):
        attribute.target = f"{body.target}.{attribute.target}"
    return graph


def as_module(graph: Graph, like: GraphModule, *, with_sources: bool = False) -> GraphModule:
    """`like` supplies the subgraphs and constants. Sources let Inductor guard on how inputs alias."""
    module = _LazyGraphModule(like, graph)
    if with_sources:
        module.meta.update(like.meta)
        for name in _MODULE_ATTRIBUTES:
            if hasattr(like, name):
                setattr(module, name, getattr(like, name))
    return module


def fake_mode() -> Any:
    return TracingContext.get().fake_mode


def add_static_input(graph: Graph, name: str, tensor: Tensor) -> Node:
    """A placeholder whose address CUDA graphs may rely on."""
    node = graph.placeholder(name)
    node._dynamo_source = None  # type: ignore[attr-defined]
    node.meta["example_value"] = fake_mode().from_tensor(tensor, static_shapes=True)
    node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    return node


def example_input(value: Any) -> Any:
    """A traced value belongs to Dynamo's fake mode, and a backend has another."""
    if not isinstance(value, Tensor):
        return value
    with fake_mode():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def traced_count(sizes: Sequence[Any]) -> int | None:
    """Their product in the call that is being traced, unless it depends on the data. It adds no guard."""
    hints: list[Any] = [size.node.hint if isinstance(size, SymInt) else size for size in sizes]
    return None if None in hints else math.prod(hints)


def is_plain_tensor(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def is_transformed(tensor: Tensor) -> bool:
    """Whether it stands within `torch.vmap` or another of `torch.func`'s transforms."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def takes_gradients(node: Node) -> bool:
    return node.target is torch._C._functorch._grad_increment_nesting


def sets_grad_mode(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def switches_mode_for_good(node: Node) -> bool:
    """Whether the node sets global state, such as an attention backend, that later nodes are traced under."""
    returns_nothing = node.op == "call_function" and "example_value" not in node.meta and not node.users
    name = getattr(node.target, "__name__", "")
    return returns_nothing and bool(
        re.match(r"_?(set_|sdpa_kernel|enter_|push_|\w+_increment_nesting)", name)
    )


def source_path(placeholder: Node) -> str:
    """`L['self']._modules['fc']._parameters['weight']` as `fc.weight`."""
    source = getattr(placeholder, "_dynamo_source", None)
    name = source.name if source else placeholder.name
    steps = [a or b or c for a, b, c in re.findall(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)", name)]
    steps = [step for step in steps if step not in ("_modules", "_parameters", "__dict__")]
    return ".".join(steps[1:] if steps[:1] == ["self"] else steps) or name


class SourceLine(NamedTuple):
    file: str
    number: str
    code: str


def source_line(node: Node) -> SourceLine | None:
    """The innermost line outside torch that led to the node."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n\s+(.*))?', node.meta.get("stack_trace") or "")
    ours = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return SourceLine(*ours[-1]) if ours else None


def guard_dtype(placeholder: Node) -> None:
    """With this optimization on, as in torch 2.11, Dynamo misses `model.to(dtype)` unless told to look."""
    source = getattr(placeholder, "_dynamo_source", None)
    if source is not None and config.use_recursive_dict_tags_for_guards:
        install_guard(AttrSource(source, "dtype").make_guard(GuardBuilder.EQUALS_MATCH))


def unguard_insides(placeholders: Sequence[Node]) -> None:
    """For subclasses whose insides follow from their type, dtype and device, which stay guarded.

    Dynamo checks the insides by calls into Python, which for a model's weights take a millisecond a step.
    """
    sources = {source.name for node in placeholders if (source := getattr(node, "_dynamo_source", None))}
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards) if sources else ():
        whole = re.sub(r"\.(core|__tensor_flatten__\(\)\[0\])$", "", guard.name)
        if whole in sources and (
            whole != guard.name or guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH"
        ):
            guards.inner.discard(guard)


def guard_equal_if_so(a: Any, b: Any) -> None:
    """Makes two symbols one, if they are equal in this call."""
    if isinstance(a, SymInt) and isinstance(b, SymInt) and a.node.expr != b.node.expr:  # noqa: SIM102
        if a.node.expr.is_Symbol and b.node.expr.is_Symbol and a.node.hint == b.node.hint is not None:
            bool(a == b)


def symbolic_floats(graph: Graph) -> dict[Node, Any]:
    """The inputs that stand for Python floats, as all do under `dynamic=True`, with their symbols."""
    inputs = graph.find_nodes(op="placeholder")
    memos = {node: getattr(node.meta.get("example_value"), "item_memo", None) for node in inputs}
    return {node: memo.node for node, memo in memos.items() if isinstance(memo, torch.SymFloat)}


_first_floats: WeakKeyDictionary[CodeType, dict[str, float]] = WeakKeyDictionary()


def retrace_with_constant_floats(graph: Graph) -> None:
    """Has Dynamo start again with floats as constants until they are seen to change, as it does by default.

    Most are constants such as pi or a norm's epsilon, and as symbols they would prevent fusing and cutting.
    """
    if config.assume_static_by_default:
        return
    first = _first_floats.setdefault(traced_code(), {})
    constants = [
        str(symbol._expr)
        for node, symbol in symbolic_floats(graph).items()
        if first.setdefault(node.name, symbol.hint) == symbol.hint
    ]
    if not all(map(TensorifyState.should_specialize, constants)):
        for name in constants:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def traced_code() -> CodeType:
    return InstructionTranslator.current_tx().output.root_tx.f_code


@contextmanager
def borrowed(backend: Callable[..., Any]) -> Iterator[None]:
    """All that is compiled in here goes to `backend`, in however many variants, and is forgotten afterwards.

    Left behind, those graphs would count against the user's recompile limit and make later sizes dynamic.
    """
    try:
        with (
            config.patch(recompile_limit=config.accumulated_recompile_limit),
            torch.compiler.set_stance(force_backend=backend),
        ):
            yield
    finally:
        torch.compiler.reset()


def compile_in_place(module: nn.Module, options: dict[str, Any], graphs: int) -> None:
    """With a recompile limit of at least `graphs`, for this module's calls alone."""
    module.compile(backend="qcompile", options=options)
    limit = config.patch(recompile_limit=max(graphs, config.recompile_limit))
    module._compiled_call_impl = limit(module._compiled_call_impl)


def forget(code: CodeType) -> None:
    """Drops the graphs of one function."""
    eval_frame.reset_code(code)


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Such as `torch.device("meta")`. Dynamo traces through a mode at every op, four times as slowly."""
    modes = utils.get_torch_function_mode_stack()
    utils.clear_torch_function_mode_stack()
    try:
        yield
    finally:
        utils.set_torch_function_mode_stack(modes)


real_tensors = unset_fake_temporarily


def has_given_up(code: CodeType | None = None) -> bool:
    """Whether a recompile limit has made Dynamo run this code, or any, uncompiled."""
    if not any("recompile limit" in reason.lower() for reason in utils.counters["unimplemented"]):
        return False
    return code is None or len(eval_frame._debug_get_cache_entry_list(code)) >= config.recompile_limit


def compiled_callables() -> Iterator[Any]:
    """What was given to each `torch.compile` that is running in this thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_code.co_filename == eval_frame.__file__:
            yield frame.f_locals["fn"]
        frame = frame.f_back


def closed_over() -> Iterator[Any]:
    """What those callables name from their closures and their globals, also within lists and dicts."""
    for function in filter(inspect.isfunction, compiled_callables()):
        function = inspect.unwrap(function)
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # not assigned yet
                yield from tree_leaves(cell.cell_contents)
        if inspect.isfunction(function):
            yield from tree_leaves([function.__globals__.get(name) for name in function.__code__.co_names])


def module_behind(function: Any) -> nn.Module | None:
    """The module that `function` is, is a method of, or wraps."""
    while function is not None:
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module):
            while isinstance(owner, eval_frame.OptimizedModule):
                owner = owner._orig_mod
            return owner
        function = getattr(function, "__wrapped__", None)
    return None


def model_of(model: Any) -> nn.Module:
    module = module_behind(model)
    if module is None:
        raise TypeError(f"Expected a torch.nn.Module or its compiled wrapper, not a {type(model).__name__}.")
    return module
