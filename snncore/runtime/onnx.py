"""A call as `torch.onnx.export` sees it: one ONNX `Scan`, with the step's operations as its body.

Parameters and constants have at least one axis there. The exporter takes a scalar within 1e-5 of 1
for 1, and drops the product with it.
"""

import sys
import warnings
import weakref
from collections.abc import Iterable, Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.formats import Dtypes
from snncore.backends.reference import function_for
from snncore.errors import SnnError
from snncore.program.fields import Operands, Results
from snncore.program.graph import Formats, StepGraph
from snncore.program.lower import Target, lower
from snncore.runtime.call import PythonStep, Values
from snncore.runtime.loop import Mix, as_read, as_stored, scan_in_python, take_step
from snncore.runtime.op_call import is_stored
from snncore.runtime.values import Value

# For each export, the states that its forward has set so far: a module's id, and the state's name
# or None for all. The key is the exporter's own wrapper of the model, which is new each time.
_set_states: weakref.WeakKeyDictionary[nn.Module, set[tuple[int, str | None]]]
_set_states = weakref.WeakKeyDictionary()


def is_exporting_onnx() -> bool:
    # Every reset asks, so the cheap tests come first. Naming `torch.onnx` would import it.
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return is_stored() and torch.onnx.is_in_onnx_export()


@_torch.constant_under_compile
def is_retrying_onnx() -> bool:
    """After an error, the exporter tries again with Dynamo. It reports the first if that fails."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def note_states(module: nn.Module, names: Iterable[str]) -> None:
    """Records that the exported forward has assigned or reset those states of the module."""
    if is_exporting_onnx() and (root := _exported_module()) is not None:
        _set_states.setdefault(root, set()).update((id(module), name) for name in names)


def note_reset(modules: Iterable[nn.Module]) -> None:
    """Records that the exported forward has reset every state of those modules."""
    if is_exporting_onnx() and (root := _exported_module()) is not None:
        _set_states.setdefault(root, set()).update((id(module), None) for module in modules)


def refuse_carried_states(module: nn.Module | None = None, names: Iterable[str] = ()) -> None:
    """Raises if the export would read a state that an earlier call left, which a file cannot keep.

    It checks those states of the module, and all modules of the model that run none of our code.
    """
    if torch.compiler.is_dynamo_compiling():
        if is_retrying_onnx():  # The exporter then reports its first error.
            raise SnnError("torch.onnx.export cannot capture snncore's layers with strict=True.")
        return
    if not is_exporting_onnx() or (root := _exported_module()) is None:
        return
    known = _set_states.setdefault(root, set())
    states = [(module, name) for name in names]
    if (id(root), None) not in known:
        states += [(each, name) for each in root.modules() for name in _unwatched_states(each)]
    for owner, name in states:
        if known.isdisjoint([(id(owner), name), (id(owner), None)]):
            raise SnnError(
                f"this {type(owner).__name__} carries its {name} from call to call, and an ONNX "
                "file keeps no state. If each call is a whole sequence, begin forward with "
                "snncore.reset(self). To stream, then assign each state from an input of forward, "
                "and return the new one."
            )
    known.add((id(root), None))


def _unwatched_states(module: nn.Module) -> list[str]:
    """Names the states of a container or an unconverted layer, whose reads we cannot see."""
    layer = vars(module).get("_snncore_companion", module)
    if hasattr(type(layer), "_usual_states"):  # One of our neurons, which checks its own.
        return []
    if hasattr(type(module), "reset_mem"):  # snnTorch's.
        return ["mem"] if getattr(module, "init_hidden", False) else []
    names = [*vars(module).get("_memories", ()), getattr(type(module), "_memory", None)]
    return [name for name in names if name and (module.training or name != "mask")]


def _exported_module() -> nn.Module | None:
    """Finds the outermost module that the exporter is running."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.onnx"):
        if frame.f_code.co_name == "_call_impl":
            found = frame.f_locals.get("self")
        frame = frame.f_back
    return found if frame and isinstance(found, nn.Module) else None


def without_default(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """With `dynamo=False`, the exporter passes the default of a model's `lengths` by position."""
    return inputs[:-1] if inputs[-1] is None and is_exporting_onnx() else inputs


def warn_of_fixed_length(reason: str) -> None:
    refuse_carried_states()
    warnings.warn(
        f"T is fixed at the example's in this ONNX file, which has a copy of the step for each "
        f"time step, since {reason}",
        RuntimeWarning,
        stacklevel=1,
    )


def without_gradients(step: StepGraph, operands: Values) -> tuple[PythonStep, Values]:
    """The step's values alone. What no time step changes is computed now, as new parameters."""
    x = operands.inputs[0]
    graph, moved = lower(step.graph, Target(x.device.type, x.dtype == torch.float64))
    roots = Results(step.output, step.traces, step.next_states)
    needed, fixed = (
        graph.cone(moved[root] for root in roots.flat()),
        graph.computed_from(step.params),
    )

    def evaluate(positions: list[int], named: dict[str, Tensor], known: dict[int, Tensor]) -> None:
        for position in positions:
            op, args, label = graph.nodes[position]
            if op in ("input", "const"):
                known[position] = named[label] if op == "input" else _operand(float(label), x)
            else:
                known[position] = function_for(op)(*(known[arg] for arg in args))

    ahead: dict[int, Tensor] = {}
    params = {name: _operand(p, x) for name, p in zip(step.params, operands.params, strict=False)}
    evaluate([position for position in needed if position in fixed], params, ahead)

    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        known = {
            position: param != 0 if graph.is_boolean(position) else param
            for position, param in zip(ahead, params, strict=True)
        }
        named = dict(zip((*step.inputs, *step.states), (*inputs, *states), strict=True))
        evaluate([position for position in needed if position not in fixed], named, known)
        return roots.refill(known[moved[root]].expand_as(inputs[0]) for root in roots.flat())

    real: list[Value] = [each.to(arithmetic_dtype(x.dtype)) for each in ahead.values()]
    real += operands.params[step.param_count :]  # The feedback's taps and weight stay last.
    return advance, Operands(operands.inputs, operands.lengths, operands.states, real)


def _operand(value: Value, x: Tensor) -> Tensor:
    dtype = arithmetic_dtype(x.dtype)
    if not isinstance(value, Tensor):  # The exporter would round the number of a `full` to float32.
        return torch.tensor([value], dtype=dtype, device=x.device)
    return value.detach().to(dtype).reshape(value.shape or (1,))


def scan_in_onnx(
    step: PythonStep,
    operands: Values,
    final_state: bool,
    formats: Formats = Formats(),  # noqa: B008 - It is a tuple.
    mix: Mix | None = None,
) -> Results[Tensor]:
    """As `scan_in_python`, for a step that reads no tensor but its arguments."""
    if type(steps := operands.inputs[0].shape[0]) is int and steps == 1:  # As in a `Stream`.
        refuse_carried_states()
        return scan_in_python(step, operands, final_state, formats, mix)
    if (scan := _torch.scan_as_one_node()) is None:
        warn_of_fixed_length("only the exporter of dynamo=True has a Scan.")
        return scan_in_python(step, operands, final_state, formats, mix)
    refuse_carried_states()
    x, lengths = operands.inputs[0], operands.lengths
    dtypes = Dtypes.of(formats, x.dtype)
    series = [as_read(each.detach(), formats, dtypes).expand_as(x) for each in operands.inputs]
    if lengths is not None:
        series.append(
            torch.arange(x.shape[0], device=x.device).view(-1, *[1] * lengths.dim()) < lengths
        )
    starts = [_own(_operand(state, x).expand(x.shape[1:])) for state in operands.states]
    params = [_operand(param, x) for param in operands.params]

    def body(*given: Tensor) -> list[Tensor]:
        rest = iter(given)
        states, inputs = [next(rest) for _ in starts], [next(rest) for _ in operands.inputs]
        is_valid = None if lengths is None else next(rest)
        results = take_step(step, mix, is_valid, inputs, states, [*rest])
        return [*map(_own, (*results.states, results.output, *results.traces))]

    with torch.no_grad():
        returned = scan(body, starts, [*map(_own, series)], tuple(map(_own, params)))
    stored = as_stored(returned[len(starts) :], dtypes)
    return stored._replace(states=returned[: len(starts)]) if final_state else stored


def _own(tensor: Tensor) -> Tensor:
    """torch's scan refuses tensors that share memory, and a state whose strides change."""
    return tensor.clone(memory_format=torch.contiguous_format)
