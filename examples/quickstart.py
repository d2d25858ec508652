"""Rotates Llama 3.1's queries and keys in both frameworks, and checks them against the float64 reference."""

import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_rope
import torch_rope
from shared_specs import Llama3, RopeSpec, reference

SPEC = RopeSpec(128, 500_000.0, scaling=Llama3(8.0, 1.0, 4.0, original_max_position_embeddings=8192))


def microseconds(call: Callable[[], Any], wait: Callable[[Any], Any], repeats: int = 20) -> float:
    wait(call())
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    wait(result)
    return (time.perf_counter() - start) / repeats * 1e6


def show(framework: str, explanation: Any, outs: list[Any], exact: list[Any], elapsed: float) -> None:
    error = max(np.abs(out - want).max() for out, want in zip(outs, exact, strict=True))
    print(f"{framework:6} backend {explanation.backend:7} error {error:.1e}  {elapsed:7.0f} us  ({explanation.reason})")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The two frameworks share the GPU.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = 8192 if device == "cuda" else 256
    random = np.random.default_rng(0)
    members = [random.standard_normal((1, tokens, heads, 128), np.float32) for heads in (32, 8)]
    positions = np.arange(1_000_000, 1_000_000 + tokens, dtype=np.int32)
    exact = reference.apply(members, SPEC, positions)
    print(f"float32 q and k, 32 + 8 heads of 128, {tokens} tokens from position 1,000,000")

    tensors = [torch.from_numpy(member).to(device) for member in members]
    in_torch = (tensors, SPEC, torch.from_numpy(positions).to(device))
    elapsed = microseconds(lambda: torch_rope.apply(*in_torch), lambda outs: outs[-1][0, 0, 0, 0].item())
    outs = [out.cpu().numpy() for out in torch_rope.apply(*in_torch)]
    show("torch", torch_rope.explain(*in_torch), outs, exact, elapsed)

    in_jax = ([jnp.asarray(member) for member in members], SPEC, jnp.asarray(positions))
    elapsed = microseconds(lambda: jax_rope.apply(*in_jax), jax.block_until_ready)
    show("jax", jax_rope.explain(*in_jax), jax.device_get(jax_rope.apply(*in_jax)), exact, elapsed)


if __name__ == "__main__":
    main()
