"""MaxText's own attention layer, forward and backward, stock beside patched.

Run `python -m benchmarks.maxtext_attention` on a GPU, with MaxText installed.
"""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

from jax_rope.integrations.maxtext import patch

os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")  # MaxText then needs no Google Cloud library or account.

_TOLERANCE = 0.03  # of each result's norm, in bfloat16


def configured(**settings: Any) -> tuple[Any, jax.sharding.Mesh]:
    """A config, and its mesh of one device."""
    import maxtext
    from maxtext.configs import pyconfig

    config = pyconfig.initialize(
        ["", str(Path(maxtext.__file__).parent / "configs/base.yml")],
        run_name="rope",
        enable_checkpointing=False,
        skip_jax_distributed_system=True,
        log_config=False,
        hardware=jax.default_backend(),
        **settings,
    )
    devices = np.array(jax.devices()[:1]).reshape([1] * len(config.mesh_axes))
    return config, jax.sharding.Mesh(devices, config.mesh_axes)


def _layer(config: Any, mesh: jax.sharding.Mesh, shape: tuple[int, ...]) -> Any:
    from maxtext.layers.attentions import Attention

    return Attention(
        config=config,
        mesh=mesh,
        num_query_heads=config.num_query_heads,
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        max_target_length=shape[1],
        attention_kernel=config.attention,
        inputs_q_shape=shape,
        inputs_kv_shape=shape,
        dtype=config.dtype,
        weight_dtype=config.weight_dtype,
        use_qk_norm=config.use_qk_norm,
        # As in its Qwen3 and OLMo 3. Its Llama has the scale in the weights.
        query_pre_attn_scalar=config.head_dim**-0.5 if config.use_qk_norm else None,
        rngs=nnx.Rngs(0),
    )


def _step(layer: Any, x: jax.Array, positions: jax.Array, grad: jax.Array) -> Any:
    """A call that gives the layer's output, and the gradients of its parameters and input."""
    graph, parameters, *rest = nnx.split(layer, nnx.Param, ...)

    def run(parameters: Any, x: jax.Array, positions: jax.Array, grad: jax.Array) -> list[jax.Array]:
        def forward(parameters: Any, x: jax.Array) -> jax.Array:
            merged = nnx.merge(graph, parameters, *rest, copy=True)
            return merged(x, x, positions, deterministic=True, model_mode="train")[0]

        out, back = jax.vjp(forward, parameters, x)
        return jax.tree.leaves((out, back(grad)))

    return functools.partial(jax.jit(run), parameters, x, positions, grad)


def contenders(model: str, batch: int, length: int, backend: str, **settings: Any) -> dict[str, Any]:
    """The stock step and the patched one, checked against each other. `settings` override the model's config."""
    config, mesh = configured(model_name=model, override_model_config=True, dtype="bfloat16", **settings)
    x, grad = jax.random.normal(jax.random.key(0), (2, batch, length, config.emb_dim), jnp.bfloat16)
    layer, positions = _layer(config, mesh, x.shape), jnp.tile(jnp.arange(length), (batch, 1))
    stock = _step(layer, x, positions, grad)
    wanted = stock()
    with patch(layer, backend=backend) as handle:
        print(handle.report())
        patched = _step(layer, x, positions, grad)
    for got, want in zip(*jax.tree.map(lambda each: each.astype(jnp.float32), (patched(), wanted)), strict=True):
        if not (error := float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))) <= _TOLERANCE:
            raise AssertionError(f"wrong output: it differs by {error:.3g} of its norm")
    return {"stock": stock, "patched": patched}


def main(_: list[str]) -> None:
    if jax.default_backend() != "gpu":
        raise app.UsageError("the benchmark needs an NVIDIA GPU")
    from benchmarks import timer  # It needs torch, and the rest of this file does not.

    given = flags.FLAGS
    for model in given.models:
        calls = contenders(model, given.batch, given.length, "pallas", attention=given.attention)
        # Without a rest the products reach the power limit, and the clock's swings hide the difference.
        timings = timer.kernel_times(list(calls.values()), given.repeats, rest=0.012)
        for (name, call), timing in zip(calls.items(), timings, strict=True):
            print(
                f"{model}, {name}: {timing.median:.0f} us ({timing.low:.0f} to {timing.high:.0f}), "
                f"{timing.median / timings[0].median:.3f} of stock, {timing.kernels} kernels, "
                f"{timer.peak_megabytes(call)} MB",
                flush=True,
            )


if __name__ == "__main__":
    flags.DEFINE_list("models", "qwen3-8b,llama3.1-8b,olmo3-7b", "MaxText's names of the models.")
    flags.DEFINE_string("attention", "cudnn_flash_jax", "MaxText's name of the attention kernel.")
    flags.DEFINE_integer("batch", 4, "Sequences.", lower_bound=1)
    flags.DEFINE_integer("length", 2048, "Tokens in a sequence.", lower_bound=1)
    flags.DEFINE_integer("repeats", 50, "Timed calls per contender.", lower_bound=2)
    app.run(main)
