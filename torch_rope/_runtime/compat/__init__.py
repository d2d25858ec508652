"""Every private API of PyTorch and Triton that the package uses, with a safe answer where one can go away.

The other modules here load the compiler, so they are imported only while it runs.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shared_specs import _values


def _find(path: str, fallback: Any) -> Any:
    found: Any = torch._C
    for name in path.split("."):
        found = getattr(found, name, None)
    return fallback if found is None else found


below_autograd = torch._C._AutoDispatchBelowAutograd
current_device = _find("_cuda_getDevice", torch.cuda.current_device)
current_stream = _find("_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)
is_any_autocast = _find("_is_any_autocast_enabled", lambda: True)
is_legacy_batched = _find("_functorch.is_legacy_batchedtensor", lambda _: False)
_dispatch_modes = _find("_len_torch_dispatch_stack", lambda: 1)
func_transforms = _find("_are_functorch_transforms_active", lambda: True)
_transform_stack = _find("_functorch.get_interpreter_stack", lambda: None)
_saved_tensor_hooks = _find("_autograd._top_saved_tensors_default_hooks", lambda _: True)
_mode = _find("_get_dispatch_mode", lambda _: True)
_is_jit_tracing = _find("_is_tracing", torch.jit.is_tracing)
_empty_on_gpu = _find("_dynamo.guards._empty_strided_cuda", None)
_FAKE = _find("_TorchDispatchModeKey.FAKE", None)
# Unlike Python's fake tensors and their mode, these are no subclass, and not on the stack of modes.
is_cpp_fake = _find("_is_fake_tensor", lambda _: False)
_is_wrapper = _find("_functorch.is_functorch_wrapped_tensor", lambda _: False)
_is_functional_base = getattr(torch, "_is_functional_tensor_base", lambda _: False)
_modules: Any = torch.nn.modules.module
PLAIN = (torch.Tensor, torch.nn.Parameter)
SERIALISER = "torch._export.serde.serialize"


def _forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be watching."""
    return func_transforms() or _forward_mode()


def is_transformed() -> bool:
    """The same, but for `functionalize` alone, which follows operators and not `autograd.Function`."""
    if _forward_mode():
        return True
    return func_transforms() and {layer.key().name for layer in _transform_stack() or ()} != {"Functionalize"}


def has_tangents(tensors: Iterable[torch.Tensor]) -> bool:
    return _forward_mode() and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def _is_traced() -> bool:
    return bool(_dispatch_modes() or func_transforms() or _is_jit_tracing()) or _is_faking()


def _is_faking() -> bool:
    return bool(_dispatch_modes()) if _FAKE is None else _mode(_FAKE) is not None


def can_trace_functions() -> bool:
    """Whether an `autograd.Function` keeps its backward pass. An export holds only the operators that it called."""
    return not (torch.compiler.is_exporting() or _is_jit_tracing() or func_transforms())


def _proxy_mode() -> Any:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode()


def is_recording_export() -> bool:
    """A strict export first runs each call only to learn its shapes."""
    return torch.compiler.is_exporting() and _proxy_mode() is not None


def lies_in_a_recorded_input(tensor: torch.Tensor) -> bool:
    """While an export is recorded: whether the tensor is, or is a view of, an argument or a buffer of the program."""
    nodes = _proxy_mode().tracer.graph.nodes
    values = [node.meta.get("val") for node in nodes if node.op in ("placeholder", "get_attr")]
    return any(isinstance(x, torch.Tensor) and storage_number(x) == storage_number(tensor) for x in values)


def is_watched() -> bool:
    """Whether a tracer, a mode or a transform expects to see every operation."""
    return _is_traced() or _forward_mode()


def has_addresses(tensors: Iterable[torch.Tensor]) -> bool:
    """False for subclasses, wrappers, fake and meta tensors, and implicit zeros."""
    try:
        return all(type(x) in PLAIN and not is_cpp_fake(x) and (x.data_ptr() or not x.numel()) for x in tensors)
    except RuntimeError:
        return False


def has_memory(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a kernel can be launched on these now. The memory of a lazily negated tensor holds other values."""
    return not _is_traced() and has_addresses(tensors) and not any(tensor.is_neg() for tensor in tensors)


def allocator(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """To be called while `device` is current. Inductor's way takes half as long as `torch.empty`."""
    if device.type == "cuda" and _empty_on_gpu is not None:
        return functools.partial(_empty_on_gpu, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def starter(compiled: Any, programs: int) -> Callable[[int, tuple[Any, ...]], None]:
    """Launches a compiled Triton kernel on a stream, as Inductor does. Only a profiler needs Triton's longer way."""
    from triton.knobs import runtime

    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def start(stream: int, arguments: tuple[Any, ...]) -> None:
        if getattr(runtime.launch_enter_hook, "calls", True) or getattr(runtime.launch_exit_hook, "calls", True):
            compiled[programs, 1, 1](*arguments, stream=stream)
        else:
            run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    return start


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None unless autocast is on for this device."""
    # Dynamo cannot ask whether a device has autocast.
    is_available = (
        device.type != "meta" if torch.compiler.is_compiling() else torch.amp.is_autocast_available(device.type)
    )
    active = is_available and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if active else None


def is_faked(tensor: torch.Tensor) -> bool:
    """Whether this tensor, or one made now, stands in for a real one."""
    if type(tensor) not in PLAIN or tensor.is_meta or torch.compiler.is_compiling():
        return True
    return is_cpp_fake(tensor) or _is_faking()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a write changes, inside the wrappers of `vmap`, `grad` and `jvp`."""
    while _is_wrapper(tensor) and not torch._is_functional_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading holds what autograd saves, which turns off its check for overwrites."""
    return _saved_tensor_hooks(True) is not None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Autograd itself keeps what is saved inside the block."""
    with contextlib.ExitStack() as restore:
        while isinstance(hooks := _saved_tensor_hooks(True), tuple):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            restore.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def is_hooked(module: Any) -> bool:
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _modules._global_forward_hooks
            or _modules._global_forward_pre_hooks
            or _modules._global_backward_hooks
            or _modules._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def own_parameters(module: Any) -> dict[str, Any]:
    """The table itself. Unlike `setattr`, it takes a plain tensor."""
    return module._parameters


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    found = getattr(tensor, "_base", None)
    return tensor if found is None else found


def parts(tensor: Any) -> list[torch.Tensor]:
    """The tensors that a subclass such as DTensor holds, or the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    held = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [part for each in held if isinstance(each, torch.Tensor) for part in parts(each)]


def is_for_inductor() -> bool:
    """Whether the graph that is being traced goes to Inductor."""
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    return isinstance(getattr(state, "fake_mode", None), torch._subclasses.FakeTensorMode)


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether a compiler, and not an export, is turning this tensor's writes into a pure graph."""
    return type(tensor).__name__ == "FunctionalTensor" and not torch.compiler.is_exporting()


def compiled_base(tensor: Any) -> torch.Tensor | None:
    """As `base`, for a tensor that `is_functional`. None for any other, or if it is more than a plain view."""
    if not is_functional(tensor) or tensor.is_neg():
        return None
    found = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    found = tensor if found is None else found
    return found if found.dtype == tensor.dtype and _is_functional_base(found.elem) else None


def storage_number(tensor: Any) -> int:
    """A number that only the aliases of a tensor share, be it real or traced."""
    return unwrapped(tensor.elem if type(tensor).__name__ == "FunctionalTensor" else tensor).untyped_storage()._cdata


def add_scale_dtype(serialiser: Any) -> None:
    """Under the number that later releases of torch give it, so that they open the same files."""
    numbers = getattr(serialiser, "_TORCH_TO_SERIALIZE_DTYPE", {})
    if numbers and torch.float8_e8m0fnu not in numbers:
        numbers[torch.float8_e8m0fnu] = 33
        serialiser._SERIALIZE_TO_TORCH_DTYPE[33] = torch.float8_e8m0fnu


def examples(sizes: Iterable[Any]) -> tuple[int, ...]:
    """The values that symbolic sizes have in the call being traced, without fixing them to those values."""
    return tuple(int(getattr(getattr(size, "node", None), "hint", None) or size) for size in sizes)


def constant(number: Any) -> Any:
    """A number that may be symbolic, fixed to its value in the call being traced."""
    if isinstance(number, (torch.SymInt, torch.SymFloat)) or (
        torch.compiler.is_dynamo_compiling() and isinstance(number, (int, float))
    ):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(number)
    return number


_values.fixers.append(constant)


def name_for_export(kind: type, name: str) -> None:
    """Lets an exported program that takes or returns this named tuple be saved."""
    from torch.utils import _pytree

    if register := getattr(_pytree, "_register_namedtuple", None):
        register(kind, serialized_type_name=name)


def hooks(module: Any) -> list[Any]:
    """The functions that `is_hooked` looks for."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    tables = [getattr(module, name, {}) for name in names] + [getattr(_modules, f"_global{name}", {}) for name in names]
    return [hook for table in tables for hook in table.values()]
