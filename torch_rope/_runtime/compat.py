"""Every private PyTorch API that the package uses. Each has a safe answer for the day it goes away."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad


def _find(path: str, fallback: Any) -> Any:
    found: Any = torch._C
    for name in path.split("."):
        found = getattr(found, name, None)
    return fallback if found is None else found


current_stream = _find("_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)
is_legacy_batched = _find("_functorch.is_legacy_batchedtensor", lambda _: False)
_dispatch_modes = _find("_len_torch_dispatch_stack", lambda: 1)
func_transforms = _find("_are_functorch_transforms_active", lambda: True)
_transform_stack = _find("_functorch.get_interpreter_stack", lambda: None)
_saved_tensor_hooks = _find("_autograd._top_saved_tensors_default_hooks", lambda _: True)
_mode = _find("_get_dispatch_mode", lambda _: True)
_FAKE = _find("_TorchDispatchModeKey.FAKE", None)
_modules: Any = torch.nn.modules.module
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be watching."""
    return func_transforms() or _forward_mode()


def only_functionalizing() -> bool:
    """Whether the only transform is `functionalize`, which follows operators but not `autograd.Function`."""
    return {layer.key().name for layer in _transform_stack() or ()} == {"Functionalize"} and not _forward_mode()


def address(tensor: Any) -> int:
    """Where an ordinary tensor's values are, and otherwise 0: for subclasses, wrappers, meta and implicit zeros."""
    try:
        return tensor.data_ptr() if type(tensor) in _PLAIN else 0
    except RuntimeError:
        return 0


def has_addresses(tensors: Iterable[torch.Tensor]) -> bool:
    return all(address(tensor) or (type(tensor) in _PLAIN and not tensor.numel()) for tensor in tensors)


def is_traced() -> bool:
    """Whether a tracer, a mode or a transform expects to see every operation."""
    return bool(_dispatch_modes() or func_transforms() or torch.jit.is_tracing())


def has_memory(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a kernel can be launched directly on these tensors."""
    return not is_traced() and has_addresses(tensors)


def is_faked(tensor: torch.Tensor) -> bool:
    """Whether this tensor, or one made now, stands in for a real one."""
    if type(tensor) not in _PLAIN or tensor.is_meta or torch.compiler.is_compiling():
        return True
    return bool(_dispatch_modes()) and (_FAKE is None or _mode(_FAKE) is not None)


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading holds what autograd saves, which turns off its check for overwrites."""
    return _saved_tensor_hooks(True) is not None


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


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    found = getattr(tensor, "_base", None)
    return tensor if found is None else found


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
