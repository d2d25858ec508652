"""The benchmarks and their targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import (
    attention,
    contenders,
    diffusion,
    front_ends,
    layers,
    mhc,
    mla,
    models,
    projection,
    qkv,
    serving,
    sweep,
    timer,
)
from benchmarks.workload import Contender, Workload

TOKENS = 16384
DIFFUSION = "Diffusion step"  # the table that needs diffusers
_CASES = ("llama-3.1", "llama-adjacent", "qwen3.5-vl")


@dataclass(frozen=True)
class Benchmark:
    table: str
    name: str
    contenders: Callable[[], list[Contender]]
    clock: Callable[[Sequence[Callable[[], Any]], int], list[timer.Timing]] = timer.kernel_times
    memory: bool = False  # whether to report each contender's peak


def _on(case: str, build: Callable[..., list[Contender]], *arguments: Any, tokens: int = TOKENS, **options: Any) -> Any:
    return lambda: build(Workload(case, tokens, **options), *arguments)


def _both_ways(table: str, name: str, case: str, targets: tuple[float | None, ...], **options: Any) -> list[Benchmark]:
    return [
        Benchmark(table, f"{name}, {task}", _on(case, contenders.out_of_place, backward, targets, **options))
        for task, backward in (("forward", False), ("backward", True))
    ]


def _packed(name: str, sequences: int) -> Benchmark:
    return Benchmark("Packed", f"qwen3.5-vl, {name}", _on("qwen3.5-vl", contenders.packed, sequences, 1.10))


def _long_steps(calls: Sequence[Callable[[], Any]], repeats: int) -> list[timer.Timing]:
    """A training step is steady, so half the rounds will do."""
    return timer.wall_times(calls, max(2, repeats // 2), burst=2)


def _step(
    name: str, build: Any, *arguments: Any, table: str = "Model step", burst: int | None = None, **more: Any
) -> Benchmark:
    clock = _long_steps if burst is None else partial(timer.wall_times, burst=burst)
    return Benchmark(table, name, partial(build, *arguments, **more), clock)


def _both_modes(name: str, *arguments: Any, **more: Any) -> list[Benchmark]:
    return [_step(name, *arguments, **more), _step(f"{name}, compiled", *arguments, compiled=True, **more)]


def _rested(calls: Sequence[Callable[[], Any]], repeats: int) -> list[timer.Timing]:
    """Without a rest, products reach the power limit, and the clock's swings hide the differences."""
    return timer.kernel_times(calls, repeats, rest=0.003)


# Tokens, K, heads, and the targets of torch and of JAX.
_PROJECTIONS = (
    (8192, 4096, (32, 8), ((1.01, 1.02, 1.03), (1.06, 1.07, 1.08))),
    (16384, 2048, (32, 4), ((1.01, 1.03, 1.08), (1.06, 1.09, 1.13))),
    (16384, 1024, (16, 8), ((1.00, 1.04, 1.09), (1.12, 1.15, 1.20))),
)
_V4 = {"table": "DeepSeek-V4"}
_QWEN = [name for name in serving.MODELS if name.startswith("Qwen")]
_DECODING = (
    *((name, tokens, (0.45, 0.6) if tokens < 256 else (0.65, 0.75)) for name in _QWEN for tokens in (1, 32, 256)),
    ("DeepSeek-V3", 32, (0.6, 0.6)),
)
# Targets are multiples of the first contender's time. A pair of them is for torch and for JAX.
_TARGETS = (1.06, 1.08)
SUITE = (
    *(each for case in _CASES for each in _both_ways("Rotation", case, case, _TARGETS)),
    *_both_ways("Rotation", "deepseek-v3", "deepseek-v3", (None, None), tokens=8192),
    Benchmark("Rotation", "qwen3.5-vl, in place", _on("qwen3.5-vl", contenders.in_place, 0.40)),
    _packed("1 sequence", 1),
    _packed("2048 sequences", 2048),
    *(
        each
        for case in _CASES
        for source in ("cos_sin", "angles", "rows")
        for each in _both_ways("Own tables", f"{case}, {source}", case, _TARGETS, source=source)
    ),
    *(
        Benchmark("Packed QKV", f"{name}, {order}", partial(qkv.split, TOKENS, order, norm, targets))
        for name, norm, targets in (("rotation", False, (2.3, 2.55)), ("QK-norm and rotation", True, (2.95, 3.25)))
        for order in ("blocked", "grouped")
    ),
    Benchmark("Front ends", "Qwen3.5", partial(front_ends.split, "Qwen3.5", TOKENS, (3.75, 4.9))),
    Benchmark("Front ends", "Gemma 4", partial(front_ends.split, "Gemma 4", TOKENS, (2.75, 2.9))),
    Benchmark("Front ends", "tables for each head, forward", partial(front_ends.by_head, TOKENS, 1.08)),
    *(
        Benchmark("Other QK-norms", name, partial(qkv.norm, TOKENS, *options))
        for name, options in {
            "with tables, forward": ("cos_sin", False, False, 1.08),
            "across heads, forward": ("positions", True, False, 1.08),
            "across heads, backward": ("positions", True, True, None),
        }.items()
    ),
    Benchmark("Fused", "QK-norm, forward", partial(qkv.norm, TOKENS, "positions", False, False, 1.15)),
    Benchmark("Fused", "QK-norm, backward", partial(qkv.norm, TOKENS, "positions", False, True, 1.95)),
    Benchmark("Fused", "split_kv, forward", partial(mla.split_kv, 8192, 0, False, (1.06, 1.10))),
    Benchmark("Fused", "split_kv, backward", partial(mla.split_kv, 8192, 0, True, (1.06, 1.10))),
    Benchmark("Fused", "split_kv, 256 sequences", partial(mla.split_kv, 8192, 256, False, (1.06, 1.10))),
    Benchmark("Fused", "MLA query in place", partial(mla.query_in_place, 8192, 0, 1.20)),
    Benchmark("Fused", "MLA query in place, 256 sequences", partial(mla.query_in_place, 8192, 256, None)),
    *(
        Benchmark(
            "QKV projection",
            f"{framework}, {tokens:,} x {depth:,}, {heads[0]} + {heads[1]} heads, {task}",
            partial(projection.project, framework, tokens, depth, heads, task, target),
            _rested,
        )
        for side, framework in enumerate(("torch", "JAX"))
        for tokens, depth, heads, targets in _PROJECTIONS
        for task, target in zip(("rotation", "norm", "training"), targets[side], strict=True)
    ),
    *(
        Benchmark(
            "Projection",
            f"project_q, {which or 'bfloat16'}",
            partial(mla.project_q, 8192, which, targets),
            _rested,
            memory=True,
        )
        for which, targets in ((None, (None, None)), ("rowwise", (1.04, 1.17)), ("both", (1.20, None)))
    ),
    *(
        Benchmark(
            "Decoding",
            f"{framework}, {name}, {tokens} token{'s' * (tokens > 1)}",
            partial(serving.decode, framework, name, tokens, targets[side]),
            serving.added_times,
        )
        for side, framework in enumerate(("torch", "JAX"))
        for name, tokens, targets in _DECODING
    ),
    *(
        Benchmark("Prefill", f"{framework}, {name}", partial(serving.prefill, framework, name, 8192, target))
        for framework, target in (("torch", 1.06), ("JAX", 1.12))
        for name in _QWEN
    ),
    *(
        Benchmark("Prefill", f"{framework}, Gemma 4", partial(serving.prefill, framework, "Gemma 4", 8192, 1.08))
        for framework in ("torch", "JAX")
    ),
    Benchmark("Caches of all layers", "JAX, 32 layers of 134 MB", layers.caches, partial(timer.wall_times, burst=5)),
    Benchmark("Host time of a write", "Qwen3-8B, 16 tokens", partial(serving.eager, 16, 1.5), timer.wall_times),
    *(
        Benchmark("Sweep", name, partial(sweep.large, options), memory="tokens" in name)
        for name, options in sweep.CASES.items()
    ),
    Benchmark("Sweep", "slices of a packed QKV", sweep.packed_qkv),
    *(
        Benchmark(
            "In a graph",
            f"{tokens} tokens",
            partial(sweep.small, tokens),
            partial(timer.kernel_times, chain=sweep.CHAIN),
        )
        for tokens in (1, 64, 1024)
    ),
    Benchmark("First call", "a new shape", sweep.first_calls, lambda calls, _: timer.wall_times(calls, 3, burst=1)),
    *(
        Benchmark(
            "Attention block",
            f"{framework}, {case}{name}",
            partial(attention.block, case, framework, *options),
            # Without a rest the products reach the power limit, and the clock's swings hide the difference.
            lambda calls, repeats: timer.kernel_times(calls, 2 * repeats, rest=0.012),
        )
        for framework in ("torch.compile", "jit")
        for case, name, *options in (
            ("llama-3.1", "", False, False),
            ("llama-adjacent", "", False, False),
            ("llama-3.1", ", packed QKV", True, False),
            ("llama-3.1", ", packed QKV with QK-norm", True, True),
        )
    ),
    Benchmark(
        "Host time", "llama-3.1, 16 tokens", _on("llama-3.1", contenders.decode, 0.4, 0.6, tokens=16), timer.wall_times
    ),
    *(
        Benchmark(
            "Host time in training", name, _on("llama-3.1", contenders.training, *more, tokens=16), timer.wall_times
        )
        for name, *more in (("forward", False, 1.0, None), ("forward and backward", True, 1.0, 1.3))
    ),
    _step("Llama training", models.transformers_training, "llama", 4, 2048),
    _step("Qwen3-VL text training", models.transformers_training, "qwen3-vl", 4, 2048),
    *_both_modes("Qwen3 training", models.transformers_training, "qwen3", 4, 2048, liger=True),
    _step("Qwen3-MoE training", models.transformers_training, "qwen3-moe", 4, 2048, liger=True),
    # Liger's experts break the graph, and take many minutes to compile and tune.
    _step("Qwen3-MoE training, compiled", models.transformers_training, "qwen3-moe", 4, 2048, True),
    _step("Qwen3-0.6B training, compiled", models.transformers_training, "qwen3-0.6b", 4, 2048, True),
    *_both_modes("Qwen3 decoding", models.transformers_decoding, "qwen3", 16, 512, burst=20),
    *_both_modes("Llama decoding", models.transformers_decoding, "llama", 16, 512, burst=20),
    _step("Megatron GPT training", models.megatron_training, 8, 1024),
    *_both_modes("Megatron GPT with QK-norm", models.megatron_training, 8, 1024, qk_norm=True),
    *(
        each
        for name, family in (("FLUX.1", "flux"), ("Qwen-Image", "qwen"), ("Wan 2.2 5B", "wan"))
        for each in _both_modes(name, diffusion.step, family, table=DIFFUSION, burst=2)
    ),
    *_both_modes("DeepSeek-V4 training", models.transformers_training, "deepseek-v4", 8, 1024, **_V4, target=0.69),
    *_both_modes("DeepSeek-V4 decoding", models.stateful_decoding, "deepseek-v4", 8, 512, 0.65, **_V4, burst=10),
    Benchmark("mHC across layers", "forward", partial(mhc.seam, 8192, 4096, False, (2.1, 2.4))),
    Benchmark("mHC across layers", "forward and backward", partial(mhc.seam, 8192, 4096, True, (5.6, 6.6))),
    *(
        Benchmark(
            "mHC in decoding",
            f"{framework}, {tokens} token{'s' * (tokens > 1)}",
            partial(mhc.decoding, framework, tokens, 4096, target),
            partial(timer.kernel_times, chain=mhc.CHAIN),
        )
        for framework, target in (("torch", 0.55), ("JAX", 0.6))
        for tokens in (1, 32)
    ),
    Benchmark("mHC", "8192 tokens of 4 x 4096", partial(mhc.block, 8192, 4096, (7.0, 10.0)), memory=True),
    Benchmark("mHC", "8192 tokens of 4 x 7168", partial(mhc.block, 8192, 7168, (None, None)), memory=True),
    Benchmark("mHC", "16 tokens of 4 x 4096", partial(mhc.block, 16, 4096, (None, None)), memory=True),
)
