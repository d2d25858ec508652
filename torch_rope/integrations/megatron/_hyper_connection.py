"""A hyper-connection for Megatron-Core's layer specs, in which autograd adds no gradients of the streams."""

from typing import Any

import torch
from megatron.core.transformer import hyper_connection as theirs

from torch_rope import MhcSpec, mhc


class HyperConnectionModule(theirs.HyperConnectionModule):  # type: ignore[misc]
    """Megatron's module, with its parameters, on `mhc.enter` and `mhc.combine`. Recomputation runs Megatron's code."""

    __module__ = "torch_rope.integrations.megatron"  # for pickles

    def __init__(self, config: Any, layer_number: int, backend: str = "auto") -> None:
        super().__init__(config, layer_number)
        self._backend = backend
        self._spec = MhcSpec(
            iterations=self.sinkhorn_iterations,
            norm_eps=self.norm_eps,
            eps_inside_root=config.mhc_norm_eps_inside_sqrt,
            pre_eps=self.compute_h_eps,
            sinkhorn_eps=self.sinkhorn_eps,
        )
        self._entered: tuple[Any, Any] = None, None  # the last input, and the same streams from its carry

    def forward(
        self,
        hidden_states: torch.Tensor,
        mhc_recompute_manager: Any = None,
        return_residual: bool = False,
        *,
        checkpoint_fn: Any = None,
    ) -> Any:
        if mhc_recompute_manager is not None or checkpoint_fn is not None:
            return super().forward(hidden_states, mhc_recompute_manager, return_residual, checkpoint_fn=checkpoint_fn)
        theirs.ensure_params_ready((self.mapping_proj.weight,))
        alpha = torch.cat([self.alpha_pre, self.alpha_post, self.alpha_res])
        streams = hidden_states.unflatten(-1, (self.n, self.hidden_size))
        line, carry = mhc.enter(streams, self.mapping_proj.weight, alpha, self.bias, self._spec, backend=self._backend)
        dtype = torch.float32 if self.config.mhc_keep_mappings_in_fp32 else hidden_states.dtype
        found, residual = (line, carry.h_res.to(dtype), carry.h_post.to(dtype)), carry.streams.flatten(-2)
        if return_residual:
            return *found, residual
        self._entered = hidden_states, residual
        return found

    def fused_h_res_h_post_bda(
        self,
        h_res: torch.Tensor,
        original_residual: torch.Tensor,
        h_post: torch.Tensor,
        layer_output_with_bias: Any,
        dropout_prob: float,
        training: bool,
        fused: bool,
        manager: Any = None,
        *,
        checkpoint_fn: Any = None,
    ) -> Any:
        # A gradient that comes back through the carry is added by the kernel.
        (entered, carried), self._entered = self._entered, (None, None)
        residual = carried if original_residual is entered else original_residual
        if manager is not None or checkpoint_fn is not None or (training and dropout_prob):
            rest = layer_output_with_bias, dropout_prob, training, fused, manager
            return super().fused_h_res_h_post_bda(h_res, residual, h_post, *rest, checkpoint_fn=checkpoint_fn)
        branch, bias = layer_output_with_bias
        streams = residual.unflatten(-1, (self.n, self.hidden_size))
        return mhc.combine(streams, branch, h_post, h_res, bias, backend=self._backend).flatten(-2)
