"""Every private PyTorch API that the package uses. Each has a safe answer for the day it goes away."""

from collections.abc import Callable, Iterable

import torch
from torch.autograd import forward_ad


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_func_transforms: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_legacy_batched: Callable[[torch.Tensor], bool] = getattr(
    getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", lambda _: True
)
_saved_tensor_hooks: Callable[[bool], object] = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be watching."""
    return _func_transforms() or getattr(forward_ad, "_current_level", 0) >= 0


def has_memory(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these are ordinary tensors that nothing traces, so that a kernel can use their addresses."""
    if _dispatch_modes() or _func_transforms() or torch.jit.is_tracing():
        return False
    return all(type(tensor) in _PLAIN and not tensor.is_meta and not _legacy_batched(tensor) for tensor in tensors)


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading holds what autograd saves, which turns off its check for overwrites."""
    return _saved_tensor_hooks(True) is not None
