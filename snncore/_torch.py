"""Every private name of torch that snncore uses, and what differs between its versions.

torch may drop any of them. A missing one gives way to a public equivalent if there is one.
Otherwise the features that need it turn off, each with one warning, and results stay right.
"""

import contextlib
import copy
import functools
import logging
import operator
import pkgutil
import re
import sys
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.torch_version import TorchVersion
from torch.utils.module_tracker import ModuleTracker

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
_Function = TypeVar("_Function", bound=Function)
_Context = Callable[[], AbstractContextManager[Any]]
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class Feature:
    """Something that works only while torch has certain private names."""

    def __init__(self, without_it: str) -> None:
        self.missing: list[str] = []
        self._without_it, self._has_warned = without_it, False

    def is_off(self) -> bool:
        """Ask before using its names. It warns the first time that the answer is yes."""
        if self.missing and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"torch {torch.__version__} lacks {', '.join(self.missing)}, so "
                f"{self._without_it}. Upgrade snncore, or use an older torch.",
                RuntimeWarning,
                stacklevel=2,
            )
        return bool(self.missing)


FUSION = Feature("compile and NormNeuron run the plain layers")
PACKING = Feature("spikes that are saved for backward keep their full size")
LAZY_STATES = Feature("a compatible neuron stores its v_seq on every call")
CHANGE_CHECK = Feature("each neuron keeps a copy of its input for backward")
NESTED_TANGENTS = Feature("a surrogate has no forward-mode derivative")
DIRECT_LAUNCH = Feature("neurons take a slower way, and nothing is fused")


@functools.cache
def is_at_least(version: str) -> bool:
    return bool(TorchVersion(torch.__version__) >= f"{version}.dev0")


@functools.cache
def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _or_public(path: str, fallback: _T) -> _T:
    found: _T | None = _find(path)
    return fallback if found is None else found


def _needed(path: str, *features: Feature) -> Any:
    found = _find(path)
    for feature in features if found is None else ():
        feature.missing.append(path.replace(":", "."))
    return found


def _attribute(path: str, *features: Feature) -> Callable[[Any], Any]:
    """Reads that attribute from an instance of its class."""
    _needed(path, *features)
    return operator.attrgetter(path.rpartition(".")[2])


# What is watching a call. Where torch cannot say, the safe answer is that something is.


def _or_assumed(path: str) -> Callable[[], int]:
    return _needed(path, DIRECT_LAUNCH) or DIRECT_LAUNCH.is_off


is_tracing: Callable[[], bool] = _or_public("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
is_fx_tracing: Callable[[], bool] = _or_public(
    "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    _find("torch.fx._symbolic_trace:is_fx_tracing") or bool,  # Its name in torch 2.8.
)
dispatch_mode_count = _or_assumed("torch._C:_len_torch_dispatch_stack")
in_functorch_transform = _or_assumed("torch._C:_are_functorch_transforms_active")
# It is -1 unless tensors may carry tangents.
forward_mode_level: Callable[[], int] = (
    DIRECT_LAUNCH.is_off
    if _needed("torch.autograd.forward_ad:_current_level", DIRECT_LAUNCH) is None
    else functools.partial(getattr, forward_ad, "_current_level")
)


def transforms() -> list[str]:
    """The running transforms of `torch.func`, such as "Vmap", "Grad" and "Jvp"."""
    levels = _find("torch._C:_functorch.get_interpreter_stack")
    return [level.key().name for level in levels() or ()] if levels else ["unknown"]


_set_tangents = _needed("torch.autograd.forward_ad:_set_fwd_grad_enabled", NESTED_TANGENTS)


def passing_outer_tangents() -> AbstractContextManager[Any]:
    """For a Function's `jvp`, where torch would drop those of an outer `jacfwd` in silence."""
    if NESTED_TANGENTS.is_off():
        raise NotImplementedError("with this torch, a surrogate has only a reverse-mode derivative")
    context: AbstractContextManager[Any] = _set_tangents(True)
    return context


def without_tangent(tensor: Tensor) -> Tensor:
    primal: Tensor = forward_ad.unpack_dual(tensor).primal
    return primal


def scan_as_one_node() -> Callable[..., Any] | None:
    """torch's `scan(body, states, series, constants)`, if this export to ONNX can translate it."""
    translated = _find("torch.onnx._internal.exporter._torchlib.ops.hop:higher_order_scan")
    return (
        _find("torch._higher_order_ops.scan:scan_op") if translated and not is_tracing() else None
    )


# Autograd.

_graph_task_id: Callable[[], int] | None = _find("torch._C:_current_graph_task_id")
# Whether the backward pass that is running has retain_graph set.
backward_keeps_graph: Callable[[], bool] = _needed(
    "torch._C:_autograd._get_current_graph_task_keep_graph", FUSION
)
# It is false under `autograd.grad` and `backward(inputs=...)`, which may ask for any tensor.
backward_is_for_all_leaves: Callable[[], bool] = _or_public(
    "torch.autograd:_is_checkpoint_valid", bool
)
# It is false inside an autograd.Function's forward.
tangents_enabled: Callable[[], bool] = _needed("torch._C:_is_fwd_grad_enabled", FUSION)
_needed("torch:Tensor._backward_hooks", FUSION)


def new_hook_table(tensor: Any) -> dict[int, Any]:
    """Makes the table that a new tensor's hooks will join, as a first `register_hook` does."""
    table: dict[int, Any] = OrderedDict()
    if (node := tensor.grad_fn) is not None:
        tensor._backward_hooks = table
        node._register_hook_dict(tensor)
    return table


_running_node = _find("torch._C:_current_autograd_node")
_next_sequence_number = _find("torch._C:_autograd._get_sequence_nr")


def backward_step() -> object:
    """Equal only while one node of one backward pass runs. Where torch cannot say, it is new."""
    node = _graph_task_id and _running_node and _running_node()
    number = getattr(node, "_sequence_nr", None)
    return (_graph_task_id(), number()) if _graph_task_id and number else object()


def backward_pass() -> object:
    """Equal only within one backward pass. Where torch cannot say, it is new."""
    return _graph_task_id() if _graph_task_id else object()


def forward_position() -> object:
    """Equal only until autograd's next node outside a trace. Where torch cannot say, it is new."""
    return _next_sequence_number() - _interception.nodes if _next_sequence_number else object()


def in_backward() -> bool:
    return _graph_task_id() >= 0 if _graph_task_id else bool(ModuleTracker().is_bw)


def unchecked_apply(function: type[Function]) -> Callable[..., Any]:
    """A Function's `apply` without the checks for torch.func, which take longer than a launch."""
    return getattr(super(Function, function), "apply", function.apply)


def with_direct_backward(function: type[_Function]) -> type[_Function]:
    """Lets autograd call its `backward` itself. torch's wrapper looks it up anew each time."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    return function


class _Interception(threading.local):
    kind: type = object
    handle: Callable[..., Any] | None = None
    started: type | None = None  # From the start of its `apply` to its forward.
    grad_mode = False  # The caller's. torch turns it off before it asks for the forward.
    is_handled = False  # From there to its `setup_context`.
    nodes = 0  # How many of those calls there were. torch makes a node for each.


_interception, _interception_lock = _Interception(), threading.Lock()
_interceptors: list[object] = []


@contextlib.contextmanager
def intercepting_functions(kind: type, handle: Callable[..., Any]) -> Iterator[None]:
    """Hands each `Function.apply` with an argument of that kind to `handle(cls, args, kwargs)`.

    torch has no hook for this, and its newer `apply` is all C. But each asks the class for its
    `_backward_cls`, its `forward` and any `setup_context`, in that order. Other threads pass.
    """
    metaclass: Any = type(Function)
    outer = _interception.kind, _interception.handle
    with _interception_lock:
        _interceptors.append(handle)
        metaclass.__getattribute__ = _look_up
    try:
        _interception.kind, _interception.handle = kind, handle
        yield
    finally:
        _interception.kind, _interception.handle = outer
        _interception.started, _interception.is_handled = None, False
        with _interception_lock:
            _interceptors.remove(handle)
            if not _interceptors:
                del metaclass.__getattribute__


def _look_up(cls: Any, name: str) -> Any:
    value, state = type.__getattribute__(cls, name), _interception
    if state.handle is None:
        return value
    if name == "_backward_cls":
        state.started, state.grad_mode = cls, torch.is_grad_enabled()
    elif name == "forward" and state.started is cls:
        state.started = None
        return functools.partial(_intercepted, cls, state.handle, state.grad_mode)
    elif name == "setup_context" and state.is_handled:
        state.is_handled = False
        return lambda *_: None
    return value


def _intercepted(
    cls: Any, handle: Callable[..., Any], grad_mode: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not any(isinstance(arg, _interception.kind) for arg in args):
        return cls.forward(*args, **kwargs)
    _interception.nodes += 1
    takes_context = cls.setup_context is Function.setup_context
    with torch.set_grad_enabled(grad_mode):
        result = handle(cls, args[takes_context:], kwargs)
    _interception.is_handled = not takes_context
    return result


def functions_behind(node: Any) -> list[type]:
    """The autograd.Functions that may have made this node of the graph. Mostly there are none."""
    if not isinstance(node, torch.autograd.function.FunctionCtx):
        return []
    if function := getattr(node, "_forward_cls", None):
        return [function]
    return [
        cls for cls in _subclasses(Function) if type(node).__name__ == f"{cls.__name__}Backward"
    ]


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def may_be_dilated(pooling_node: Any) -> bool:
    return bool(max(getattr(pooling_node, "_saved_dilation", [2])) > 1)


# Hooks for saved tensors.

_top_hooks = _needed(
    "torch._C:_autograd._top_saved_tensors_default_hooks", PACKING, FUSION, CHANGE_CHECK
)
push_saved_tensor_hooks: Callable[[Any, Any], object] = _or_public(
    "torch._C:_autograd._push_saved_tensors_default_hooks",
    lambda pack, unpack: torch.autograd.graph.saved_tensors_hooks(pack, unpack).__enter__(),
)
pop_saved_tensor_hooks: Callable[[], object] = _or_public(
    "torch._C:_autograd._pop_saved_tensors_default_hooks",
    lambda: torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach).__exit__(),
)


# A test for the eager launch, which adds no Python frame. It is true where torch cannot say.
may_have_saved_tensor_hooks: Callable[[], object] = (
    functools.partial(_top_hooks, True) if _top_hooks else CHANGE_CHECK.is_off
)


def is_plain_forward() -> bool:
    """Whether no backward pass, hook for saved tensors or autograd.Function is running."""
    if FUSION.missing or not _graph_task_id:
        return False
    return _graph_task_id() < 0 and tangents_enabled() and _top_hooks(True) is None


def in_function_forward() -> bool:
    return not (FUSION.missing or tangents_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost pair, which is the only one that torch calls."""
    hooks: SavedTensorHooks | None = _top_hooks(True)
    return hooks


# Modes.

has_function_mode: Callable[[], bool] = (
    _needed("torch._C:_is_torch_function_mode_enabled", FUSION) or bool
)
innermost_function_mode: Callable[[], object] = _needed(
    "torch.overrides:_get_current_function_mode", FUSION
) or type(None)
function_modes: Callable[[], list[Any]] = _needed(
    "torch.overrides:_get_current_function_mode_stack", FUSION, PACKING
)
pop_function_mode: Callable[[], Any] = _needed(
    "torch._C:_pop_torch_function_stack", FUSION, PACKING
)
push_function_mode: Callable[[Any], None] = _needed(
    "torch._C:_push_on_torch_function_stack", FUSION, PACKING
)
no_torch_function: _Context = _needed(
    "torch._C:DisableTorchFunction", FUSION, PACKING, LAZY_STATES, CHANGE_CHECK
)
no_dispatch_modes: _Context = (
    _needed("torch.utils._python_dispatch:_disable_current_modes", LAZY_STATES)
    or contextlib.nullcontext
)

DispatchMode: Any = _or_public("torch.utils._python_dispatch:TorchDispatchMode", object)

_jit_trace = _find("torch._C:_get_tracing_state")
_set_jit_trace = _find("torch._C:_set_tracing_state")


@contextlib.contextmanager
def no_jit_tracing() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if _jit_trace and _set_jit_trace and (running := _jit_trace()):
            undo.callback(_set_jit_trace, running)
            _set_jit_trace(None)
        yield


def outside_jit_trace(function: _F) -> _F:
    """For checks. `torch.jit.trace` would warn of each size that they compare."""

    @functools.wraps(function)
    def untraced(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not is_tracing():
            return function(*args, **kwargs)
        with no_jit_tracing():
            return function(*args, **kwargs)

    return cast("_F", never_compiled(untraced))


# Tensors and their subclasses.

version: Callable[[Tensor], int] = _attribute(
    "torch:Tensor._version", FUSION, PACKING, LAZY_STATES, CHANGE_CHECK
)
has_storage: Callable[[Tensor], bool] = _needed("torch._C:_has_storage", PACKING, FUSION)
_can_decompose = _attribute("torch._ops:OpOverload._can_decompose", FUSION)
_schema = operator.attrgetter("_schema")
# The kernel of `native_dropout`. It takes the share to keep, and a generator.
fused_dropout: Callable[..., tuple[Tensor, Tensor]] = _needed("torch:_fused_dropout", FUSION)


# What `torch.nn.functional` calls. Dynamo leaves some of these in its graphs, such as `pad`.
layer_functions = _or_public("torch._C:_nn", object())


def known_version(tensor: Tensor) -> int:
    """The tensor's version, or 0 where it has none."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def known_versions(tensors: Sequence[Tensor]) -> list[int]:
    """`known_version` of each, in a fraction of the time."""
    try:
        return [*map(version, tensors)]
    except (RuntimeError, AttributeError):
        return [*map(known_version, tensors)]


def has_values(tensor: Tensor) -> bool:
    """Whether Python can read them. Under vmap a tensor stands for many."""
    return not (tensor.is_meta or (is_transformed() and _is_batched(tensor)))


def _is_batched(tensor: Tensor) -> bool:
    try:
        tensor.new_zeros(()).item()
    except RuntimeError:
        return True
    return False


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of, if torch can say."""
    return getattr(tensor, "_base", None)


def can_decompose(op: Any) -> bool:
    return bool(_can_decompose(op)())


def decompose(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the ops that it is made of in eager mode. `op.decompose` may choose the compiler's."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def op_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of an op's call by name, defaults included."""
    known = _schema(op).arguments
    defaults = {each.name: each.default_value for each in known}
    return defaults | {each.name: value for each, value in zip(known, args, strict=False)} | kwargs


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    given = op_arguments(op, args, kwargs)
    known = _schema(op).arguments
    return [given[each.name] for each in known if each.alias_info and each.alias_info.is_write]


def _same_storage(a: Tensor, b: Tensor) -> bool:
    is_dense = a.layout == b.layout == torch.strided
    return is_dense and Tensor.untyped_storage(a) is Tensor.untyped_storage(b)


def _has_no_memory(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


share_memory = _or_public("torch._C:_is_alias_of", _same_storage)
# autograd makes such tensors for gradients that it knows to be zero.
is_lazy_zero = _or_public("torch:Tensor._is_zerotensor", _has_no_memory)

tree_leaves: Callable[[Any], list[Any]] = _needed("torch.utils._pytree:tree_leaves", FUSION)
tree_flatten: Callable[[Any], Any] = _needed("torch.utils._pytree:tree_flatten", FUSION)
tree_map_only: Callable[..., Any] = _needed("torch.utils._pytree:tree_map_only", FUSION)

# Modules. Subclasses also override `_apply`, `_load_from_state_dict` and
# `_replicate_for_data_parallel`. Those are torch's to call, so nothing fails if they go.

BatchNorm: Any = nn.BatchNorm1d.__base__
# An nn.Module keeps its parameters, buffers and children in these dictionaries.
MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"
has_global_hook = _needed("torch.nn.modules.module:_has_any_global_hook", FUSION) or FUSION.is_off
FUSION.missing += (
    f"torch.nn.Module.{name}"
    for name in (*MODULE_HOOKS, COMPILED_CALL)
    if not hasattr(nn.Module(), name)
)
_MONITOR_KEY = -1  # Among the hooks. torch counts its own keys up from 0.
_read_hooks = operator.attrgetter(*MODULE_HOOKS, COMPILED_CALL)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in a fifth of its time, and in another order."""
    found, seen = [model], {None, model}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """What `nn.Module.compile` does."""
    vars(module)[COMPILED_CALL] = call


def compiled_call(module: nn.Module) -> object:
    return vars(module).get(COMPILED_CALL)


def called_module(name: str, attribute: object) -> nn.Module | None:
    """The module whose call has just led to that attribute of it. A shallow copy shares those."""
    frame: Any = sys._getframe(2)
    for _ in range(4):  # Wrappers of the compiler's may lie between.
        if frame and frame.f_globals is vars(nn.modules.module):
            module = frame.f_locals.get("self")
            return module if getattr(module, "__dict__", {}).get(name) is attribute else None
        frame = frame and frame.f_back
    return None


@contextlib.contextmanager
def scripts_as_python() -> Iterator[None]:
    """Makes each scripted function run its Python source on a proxy, which it would refuse."""
    cls: Any = torch.jit.ScriptFunction
    scripted = cls.__call__

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        source = getattr(function, "_torchdynamo_inline", None)
        if source and any(isinstance(x, torch.fx.Proxy) for x in tree_leaves((args, kwargs))):
            return source(*args, **kwargs)
        return scripted(function, *args, **kwargs)

    cls.__call__ = call
    try:
        yield
    finally:
        cls.__call__ = scripted


def call_uncompiled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made it for one call."""
    return "_is_replica" in vars(module)


def is_hooked(*modules: nn.Module) -> bool:
    """Whether a hook or a compiler would be given what goes into or comes out of one of them."""
    is_possible = any(map(any, map(_read_hooks, modules)))
    is_own = is_possible and any(own_hooks(each) or compiled_call(each) for each in modules)
    return bool(is_own or has_global_hook())


def may_be_watched(module: nn.Module) -> bool:
    """Whether a hook, a tracer or a function mode may see its call, or that is in backward."""
    is_hooked = any(_read_hooks(module)) or has_global_hook()
    return bool(is_hooked or is_tracing() or has_function_mode() or in_backward())


def forward_pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def own_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """All but a monitor's, which no fusion needs to give way to."""
    tables = [getattr(module, name, {}) for name in MODULE_HOOKS]
    return [hook for table in tables for key, hook in table.items() if key != _MONITOR_KEY]


def set_monitor_hook(module: nn.Module, hook: Callable[..., None] | None) -> None:
    """A first forward hook. With a new key each time, Dynamo would capture the model again."""
    hooks: Any = module._forward_hooks
    if hook is None:
        del hooks[_MONITOR_KEY], module._forward_hooks_with_kwargs[_MONITOR_KEY]
    else:
        hooks[_MONITOR_KEY], module._forward_hooks_with_kwargs[_MONITOR_KEY] = hook, True
        hooks.move_to_end(_MONITOR_KEY, last=False)


copy_each: Callable[[Any, Any], object] = _or_public(
    "torch:_foreach_copy_", lambda copies, tensors: [*map(Tensor.copy_, copies, tensors)]
)


multiply_each: Callable[[Any, int], Sequence[Tensor]] = _or_public(
    "torch:_foreach_mul", lambda tensors, factor: [each * factor for each in tensors]
)


def _add_in_turn(targets: Any, terms: Any, *, alpha: float = 1) -> None:
    for place, target in enumerate(targets):
        target.add_(terms[place] if isinstance(terms, list) else terms, alpha=alpha)


# It takes a list of terms, or one number with no `alpha`.
add_each: Callable[..., object] = _or_public("torch:_foreach_add_", _add_in_turn)


def process_group(name: str) -> Any:
    return pkgutil.resolve_name("torch.distributed.distributed_c10d:_resolve_process_group")(name)


# CUDA. The private forms skip Python wrappers and the dispatcher, which cost more than a launch.

current_cuda_device: Callable[[], int] = _or_public(
    "torch._C:_cuda_getDevice", torch.cuda.current_device
)
current_cuda_stream: Callable[[int], int] = _or_public(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_gpu: Callable[..., Tensor] = _or_public(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
empty_on_the_cpu: Callable[..., Tensor] = _or_public(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition:
        raise ValueError(message)


assert_on_device = _or_public("torch:_assert_async", _assert_on_host)


_set_allocator = _find("torch._C:_accelerator_setAllocatorSettings") or _find(
    "torch._C:_cuda_cudaCachingAllocator_set_allocator_settings"  # Its name in torch 2.8.
)
_memory_snapshot = _find("torch.cuda.memory:_snapshot")


@contextlib.contextmanager
def expandable_segments() -> Iterator[None]:
    """Makes torch's GPU allocator grow one range of addresses, in which freed neighbours merge.

    It does nothing where torch has no such segments, or has them on already.
    """
    can_set = _set_allocator and _memory_snapshot and sys.platform == "linux" and torch.version.cuda
    settings = _memory_snapshot()["allocator_settings"] if can_set else {}
    chosen = next((text for name, text in settings.items() if name.endswith("ALLOC_CONF")), None)
    if chosen is None or settings["expandable_segments"]:
        yield
        return
    # Each call resets the options that it does not name.
    own = [each for each in chosen.split(",") if each.strip()]
    try:
        _set_allocator(",".join([*own, "expandable_segments:True"]))
        yield
    finally:
        _set_allocator(",".join([*own, "expandable_segments:False"]))
        _set_allocator(",".join(own))


def convolution_with_flags(*args: Any, **flags: bool) -> Tensor:
    """`torch.convolution`, with cuDNN's flags as arguments. Those of torch serve every thread."""
    result: Tensor = torch.ops.aten._convolution.default(*args, **flags)
    return result


def flag_reader(private: str, public: str) -> Callable[[], Hashable]:
    """Reads a flag of `torch.backends`, with none of the Python that its public name runs."""
    slow = functools.partial(operator.attrgetter(public), torch.backends)
    return _or_public(f"torch._C:_get_{private}", slow)


# Whether cuBLAS may sum in 16 bits.
REDUCTIONS = [
    flag_reader(f"cublas_allow_{name}", f"cuda.matmul.allow_{name}")
    for name in (
        "fp16_reduced_precision_reduction",
        "bf16_reduced_precision_reduction",
        "fp16_accumulation",
    )
]


def precisions() -> tuple[str, ...]:
    """How a GPU multiplies float32, such as "tf32": in matmuls first, and then in cuDNN."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    if is_at_least("2.9"):  # The older flags raise once these have been set.
        return matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.fp32_precision
    return tuple("tf32" if each.allow_tf32 else "ieee" for each in (matmul, cudnn))


# The compiler. Its public decorators import all of it, which takes seconds.

_disable = _or_public("torch._compile:_disable_dynamo", torch.compiler.disable)
_frame_controls = [
    _find(f"torch._C:_dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
]


def constant_under_compile(function: _F) -> _F:
    """What `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation must see each operation."""
    if not in_functorch_transform():
        return forward_mode_level() >= 0
    if not is_at_least("2.13") and _is_capturing_a_gradient():
        raise RuntimeError(
            f"torch {torch.__version__} may give zeros for a neuron's derivative where "
            "torch.compile is around torch.func. Leave torch.compile out, or use torch 2.13 or "
            "later."
        )
    return True


def _is_capturing_a_gradient() -> bool:
    """Our loop breaks the graph, and Dynamo then compiles the function that `vjp` returns."""
    try:
        _capture()
    except AttributeError:
        return False
    return "Grad" in transforms()


def guard_compiled_code(
    holds: Callable[[], bool], names: Container[str] = (), identities: Container[int | None] = ()
) -> bool:
    """Makes the code that torch.compile is tracing run only while `holds()`.

    It is false if torch cannot do that. It is also false if that code has assigned one of `names`
    or changed one of those objects, since torch.compile puts such changes off until its end.
    """
    try:
        changes = _capture().side_effects
        for variable, assigned in changes.store_attr_mutations.items():
            is_new = type(variable.mutation_type).__name__.endswith("New")
            if not is_new and any(name in names for name in assigned):
                return False
        for found in changes.keepalive:
            is_watched = id(found) in identities and isinstance(found, dict | list | set | deque)
            if is_watched and found in changes and changes.is_modified(changes[found]):
                return False

        def create(builder: Any, _: object) -> None:
            reason = ["a value that a neuron's step reads has changed"]
            add = functools.partial(builder.guard_manager.root.add_lambda_guard, lambda _: holds())
            try:
                add(reason, None)
            except TypeError:  # An older torch takes no stack.
                add(reason)

        source = _find("torch._dynamo.source:GlobalStateSource")()
        _find("torch._dynamo.guards:install_guard")(source.make_guard(create))
        return True
    except (AttributeError, TypeError):
        return False


def guard_input(source: Any, holds: Callable[[Any], bool]) -> None:
    """Makes the code that Dynamo is tracing run only while the value at `source` passes a test.

    The test runs after Dynamo's own. Among those, it would be skipped while no dict has changed.
    """
    guards = dynamo("guards")

    def create(builder: Any, guard: Any) -> None:
        code, names = [f"holds({builder.arg_ref(guard)})"], guards._get_closure_vars()
        builder.add_python_lambda_leaf_guard_to_root(code, code, {**names, "holds": holds})

    guards.install_guard(source.make_guard(create))


def is_new_in_capture(key: Hashable) -> bool:
    """Whether this is the first time that the graph which Dynamo is building meets that key."""
    try:
        seen: set[Hashable] = vars(_capture()).setdefault("snncore_seen", set())
    except AttributeError:
        return True
    is_new = key not in seen
    seen.add(key)
    return is_new


def outside_graphs(function: _F) -> _F:
    """What `torch.compiler.disable` does."""
    disabled: _F = _disable(function)
    return disabled


def never_compiled(function: _F) -> _F:
    """For a function that intercepts calls. It may be inlined into a graph, but never starts one.

    After a graph break, torch.compile would compile it by itself, and could then run the graph of
    one intercepted call for another. Unlike `outside_graphs`, this costs no time.
    """
    set_strategy, strategy, skip = _frame_controls
    if None in _frame_controls:
        return outside_graphs(function)
    set_strategy(function.__code__, strategy(skip, skip))
    return function


def never_traced(function: Any) -> None:
    """Makes Dynamo break its graph at each call of the function, with no wrapper around that."""
    function._torchdynamo_disable = True
    never_compiled(function)


OUR_BACKEND = "snncore"
_HOOK_GUARD = "EMPTY_NN_MODULE_HOOKS_DICT"
# Dynamo's name for one of our globals. `use_backend` changes a `_scope`.
_OWN_GLOBAL = re.compile(r"(\w+\()*G\['__import_snncore_dot_\w+'\](?!.*(scope|\.torch\.))")


@constant_under_compile
def compiles_for_us() -> bool:
    """Whether the code that Dynamo is tracing goes to our backend."""
    try:
        return bool(_capture().compiler_fn.__name__ == OUR_BACKEND)
    except AttributeError:
        return False


@functools.cache
def dynamo(path: str) -> Any:
    """One of Dynamo's modules, or a name in one, as in "exc:SkipFrame"."""
    return pkgutil.resolve_name(f"torch._dynamo.{path}")


def _capture() -> Any:
    """The graph that Dynamo is building on this thread. With none, it raises AttributeError."""
    return _find("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx().output


def capture_notes() -> list[Any]:
    """A list that the traced code can fill for the backend of the graph that Dynamo is building."""
    notes: list[Any] = capture_attribute("snncore_notes", list)
    return notes


def capture_attribute(name: str, make: Callable[[], Any]) -> Any:
    """An object that lasts as long as this attempt at a graph."""
    try:
        return vars(_capture()).setdefault(name, make())
    except AttributeError:
        return make()


def kept_between_attempts(name: str, make: Callable[[], Any]) -> Any:
    """An object that lasts through all of Dynamo's attempts at one graph."""
    return vars(_capture().root_tx.speculation_log).setdefault(name, make())


def python_dispatcher() -> AbstractContextManager[Any]:
    """Fakes with symbolic sizes need it."""
    context: AbstractContextManager[Any] = dynamo("utils:enable_python_dispatcher")()
    return context


def lazy_variable(maker: Any) -> Any:
    """One of Dynamo's variables, which becomes `maker.make()` when Dynamo first looks at it."""
    return dynamo("variables.lazy:LazyVariableTracker")(_lazy_cache()(maker))


def maker_of(variable: Any) -> Any:
    """What `lazy_variable` was given, unless Dynamo has looked at that variable."""
    cache = vars(variable).get("_cache")
    return getattr(cache, "maker", None) if cache is not None and cache.vt is None else None


@functools.cache
def _lazy_cache() -> type:
    class Cache(dynamo("variables.lazy:LazyCache")):  # type: ignore[misc]
        vt = source = name_hint = source_location = None
        value = property(lambda self: self.maker.peek())

        def __init__(self, maker: Any) -> None:
            self.maker = maker

        def realize(self) -> None:
            self.vt = self.maker.make()

    def peek_type(variable: Any) -> Any:
        return maker.kind if (maker := maker_of(variable)) else own_peek_type(variable)

    lazy = dynamo("variables.lazy:LazyVariableTracker")
    own_peek_type, lazy.peek_type = lazy.peek_type, peek_type
    return Cache


def bookkeeping_fields(variable: Any) -> set[str]:
    """The fields of one of Dynamo's variables that hold no other variables."""
    fields: set[str] = variable._nonvar_fields
    return fields


def may_be_symbolic(source: Any, fake: Tensor | None = None) -> bool:
    """For an int or a tensor that Dynamo has read. A module's tensors keep their sizes."""
    kind = source.guard_source
    is_held = kind.is_unspecialized_nn_module() or kind.is_specialized_nn_module()
    is_weight = fake is not None and (is_held or isinstance(fake, nn.Parameter))
    return (
        not is_weight
        and "TEMP" not in kind.name
        and not dynamo("source:is_constant_source")(source)
    )


def captured_code() -> set[Any]:
    """The code of each function that Dynamo has traced into that graph."""
    return set(pkgutil.resolve_name("torch._guards:TracingContext").get_traced_code() or ())


def apply_compiler_settings(**others: bool) -> Callable[[], object]:
    """Dynamo then guards on hooks, keeps a graph whole under DDP, and takes more kinds of call.

    Returns the function that undoes this.
    """
    return _settings_patcher(max(dynamo("config").recompile_limit, 32), **others)()


@functools.cache
def _settings_patcher(limit: int, **others: bool) -> Callable[[], Callable[[], object]]:
    """`config.patch` would take a small model's replay a fifth of its time."""
    _prepare_dynamo()
    own = {"skip_nnmodule_hook_guards": False, "optimize_ddp": False, "recompile_limit": limit}
    own["record_runtime_overhead"] = False  # A profiler's mark in each graph's own bytecode.
    patcher: Any = dynamo("config")._make_closure_patcher(**own, **others)
    return patcher  # type: ignore[no-any-return]


def uncount_change(tensor: Tensor) -> Tensor:
    """Ends `tensor.data = ...` in a graph. Dynamo's own way raises for an inference tensor."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (max(tensor._version - 1, 0),))
    return tensor


def dict_values_to_come(iterator: Any) -> list[Any]:
    """For one of Dynamo's iterators. From torch 2.13 on, a dict has kinds of its own."""
    view = getattr(type(iterator), "view_type", "keys")
    rest = [] if view == "keys" else list(copy.copy(iterator._iter))
    return [value for _, value in rest] if view == "items" else rest


def skip_frame(reason: str) -> NoReturn:
    """For a backend: the function that Dynamo has captured runs as Python, and its callees try."""
    logging.getLogger("snncore").info("A function runs uncompiled, since %s", reason)
    raise pkgutil.resolve_name("torch._dynamo.exc:SkipFrame")(reason)


def restart_unless_prepared() -> None:
    """For a backend: makes Dynamo trace again if it has traced without our changes to it."""
    if not _prepare_dynamo.cache_info().currsize:
        _prepare_dynamo()
        restart_capture()


def restart_capture() -> NoReturn:
    """Makes Dynamo trace its function again, with no memory of this attempt."""
    _capture().root_tx.speculation_log.clear()
    raise dynamo("exc:TensorifyScalarRestartAnalysis")


@functools.cache
def _prepare_dynamo() -> None:
    """Wraps some of Dynamo's functions. For any other backend they give what they gave."""
    _watch_contexts()
    _correct_fakes()
    _explain_aliases_safely()


def _explain_aliases_safely() -> None:
    """Before 2.16, Dynamo's log line for a new capture raises if a list has become shorter."""
    guards = dynamo("guards")
    explain = guards.recompilation_reason_for_no_tensor_aliasing_guard

    def explain_or_say_less(*args: Any, **kwargs: Any) -> Any:
        try:
            return explain(*args, **kwargs)
        except (LookupError, AttributeError, TypeError):
            return ["Duplicate tensors found"]

    guards.recompilation_reason_for_no_tensor_aliasing_guard = explain_or_say_less


def _correct_fakes() -> None:
    """Gives Dynamo's fakes the strides and dtypes of the real results, where they differ."""
    utils = dynamo("utils")
    run_node, usual_format = utils.run_node, _find("torch._prims_common:suggest_memory_format")

    def run_and_correct(tracer: Any, node: Any, *args: Any) -> Any:
        fake = run_node(tracer, node, *args)
        if node.target is nn.functional.batch_norm and fake.is_cpu and compiles_for_us():
            return fake.contiguous(memory_format=usual_format(fake))  # Only channels-last is kept.
        if node.target is nn.functional.interpolate and compiles_for_us():
            return fake.to(_interpolated_dtype(fake, *args[:2]))
        return fake

    utils.run_node = run_and_correct


def _interpolated_dtype(fake: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    """Autocast runs most modes in float32, which Python's dispatcher does not know."""
    mode, shape = args[3] if len(args) > 3 else kwargs.get("mode", "nearest"), (2,) * fake.dim()
    with pkgutil.resolve_name("torch._dispatch.python:no_python_dispatcher")():
        probe = torch.empty(shape, dtype=fake.dtype, device=fake.device)
        result: Tensor = nn.functional.interpolate(probe, scale_factor=2, mode=mode)
    return result.dtype


def objects_on_contexts() -> list[tuple[type, dict[str, Any]]] | None:
    """Each autograd.Function in Dynamo's graph whose `ctx` has more than numbers and tensors.

    It comes with those objects, and the graph then serves only them. None if one has no source.
    """
    contexts = [each for each in getattr(_capture(), "snncore_contexts", {}).values() if each[1]]
    kept = [each for _, context in contexts for each in context.values()]
    kinds = ("UserDefinedObject", "FrozenDataClass", "UserFunction")
    if not all(each.source and _kind_of(each) in kinds for each in kept):
        return None
    for each in kept:
        dynamo("guards:install_guard")(each.make_guard(dynamo("guards:GuardBuilder").ID_MATCH))
    return [
        (cls, {name: vars(v).get("fn", vars(v).get("value")) for name, v in context.items()})
        for cls, context in contexts
    ]


def functions_with_objects() -> set[type]:
    return {cls for cls, kept in getattr(_capture(), "snncore_contexts", {}).values() if kept}


def _watch_contexts() -> None:
    """Looks at each `ctx` just after its `apply`, since Dynamo forgets it."""
    functions = dynamo("variables.misc:AutogradFunctionVariable")
    apply = functions.call_apply

    def apply_and_look(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = frame.output.side_effects  # torch 2.8 replaces these with a copy from before.
        result = apply(self, frame, *args, **kwargs)
        if compiles_for_us():
            stored = earlier.store_attr_mutations | frame.output.side_effects.store_attr_mutations
            found = vars(frame.output).setdefault("snncore_contexts", {})
            for each in stored:
                if each not in found and _kind_of(each) == "AutogradFunctionContext":
                    kept = {k: v for k, v in stored[each].items() if not _is_fixed(v, stored)}
                    found[each] = self.fn_cls, {k: v.realize() for k, v in kept.items()}
        return result

    functions.call_apply = apply_and_look


def _kind_of(variable: Any) -> str:
    return kind_of(variable.realize())


def kind_of(variable: Any) -> str:
    """The name of its class in Dynamo. Unlike `isinstance`, this leaves a lazy variable unread."""
    name = type(variable.unwrap()).__name__.removesuffix("Variable")
    # torch 2.16 has a class for each type of constant.
    is_literal = name.endswith("Constant") and "Lazy" not in name
    return "Constant" if is_literal else name


def _is_fixed(variable: Any, stored: dict[Any, dict[str, Any]]) -> bool:
    """Whether no outside code can change what Dynamo's variable holds, tensors aside."""
    if _kind_of(variable) in ("Tuple", "Size"):
        return all(_is_fixed(each, stored) for each in variable.items)
    if variable in stored and type(variable.mutation_type).__name__.endswith("New"):
        others = {owner: values for owner, values in stored.items() if owner is not variable}
        return all(_is_fixed(each, others) for each in stored[variable].values())
    return _kind_of(variable) in ("Constant", "Tensor", "SymNode", "UnspecializedPython")


def guard_hooks() -> None:
    """Makes Dynamo compile the current graph again once a hook is added that it would run."""
    guards = pkgutil.resolve_name("torch._dynamo.guards")
    tables = [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]
    hooks = [*map(list, tables)]
    guard_compiled_code(lambda: [*map(list, tables)] == hooks)
    context = pkgutil.resolve_name("torch._guards:TracingContext").try_get()
    for guard in list(context.guards_context.dynamo_guards) if context else ():
        if getattr(guard.create_fn, "__name__", None) == _HOOK_GUARD:
            source = guard.originating_source
            guards.install_guard(source.make_guard(guards.GuardBuilder.SEQUENCE_LENGTH))


def drop_guards_on_own_code(marker: str) -> None:
    """Assumes that nobody replaces our modules' globals, or a method of an object at `marker`."""
    context = pkgutil.resolve_name("torch._guards:TracingContext").get()
    guards = context.guards_context.dynamo_guards.inner
    for guard in [*guards]:
        settings, name = getattr(guard.create_fn, "keywords", {}), guard.name
        kind = getattr(getattr(guard.create_fn, "func", None), "__name__", "")
        is_override = kind == "NOT_PRESENT_IN_GENERIC_DICT" and settings["attr"].startswith("_")
        is_method = marker in name and (is_override or f"{marker}).__" in name)
        other = getattr(settings.get("source_b"), "name", name)  # It is a method in torch 2.8.
        if is_method or all(map(_OWN_GLOBAL.match, (name, other() if callable(other) else other))):
            guards.discard(guard)


def is_plain_fake(tensor: Tensor) -> bool:
    """Whether it is Dynamo's stand-in for an ordinary, dense tensor."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor).__name__ == "FakeTensor" and is_dense


def size_hint(size: Any) -> int:
    """A symbolic size's value in the call that is being compiled. It adds no guard."""
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


def is_known_size(size: Any) -> bool:
    """False for one that depends on a tensor's values."""
    return not isinstance(size, torch.SymInt) or size.node.hint is not None


def checkpoint_settings(body: Any) -> dict[str, Any]:
    """The arguments of `checkpoint` that Dynamo has moved to the graph of its function."""
    context = body.meta.get("_checkpoint_context_fn")
    return {"context_fn": context} if context else {}


# Inductor. Importing it takes seconds.


def has_triton() -> bool:
    return bool(pkgutil.resolve_name("torch.utils._triton:has_triton")())


def fake_mode(is_symbolic: bool) -> Any:
    """Tensors that are made inside it have no memory. `make_fx` takes them as examples."""
    sizes = pkgutil.resolve_name("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
    mode = pkgutil.resolve_name("torch._subclasses:FakeTensorMode")
    return mode(shape_env=sizes, static_shapes=not is_symbolic)


def make_fx(function: Callable[..., Any], *, tracing_mode: str) -> Callable[..., Any]:
    tracer = pkgutil.resolve_name("torch.fx.experimental.proxy_tensor:make_fx")
    traced: Callable[..., Any] = tracer(lambda *given: function(*given), tracing_mode=tracing_mode)
    return traced


def compile_with_inductor(traced: Any, fakes: Sequence[Any], options: dict[str, Any]) -> Any:
    return pkgutil.resolve_name("torch._inductor:compile")(traced, fakes, options)


def guard_of(fakes: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """Tests whether real arguments have all that was assumed of those symbolic ones so far."""
    sizes = next(each.fake_mode.shape_env for each in fakes if hasattr(each, "fake_mode"))
    guards = sizes.produce_guards_expression(fakes, ignore_static=False)
    return lambda given: not guards or bool(sizes.evaluate_guards_expression(guards, given))
