"""The contenders for the step between a serving layer's QKV product and its attention."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
import triton
import triton.language as tl

import jax_rope
import torch_rope
from benchmarks import peers, timer
from benchmarks.passes import PEER, noise, within
from benchmarks.workload import Contender, to_jax
from shared_specs import QkNorm, RopeSpec

LAYERS, PAGE, SCALE, CONTEXT = 24, 16, 0.5, 32768
_FP8 = 0.04  # Its rounding is 2.7% of the norm.
# So that every chain has the same products.
_ON_CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


@dataclass(frozen=True)
class Model:
    depth: int
    members: tuple[tuple[int, int], ...]  # heads and width: of q, and of the two parts of a row of the cache
    cache: torch.dtype = torch.bfloat16
    spec: RopeSpec = RopeSpec(128, 1e6)  # noqa: RUF009
    normalises_v: bool = False

    @property
    def is_latent(self) -> bool:
        return self.spec.placement == "trailing"

    @property
    def sizes(self) -> list[int]:
        return [heads * width for heads, width in self.members]

    @property
    def scale(self) -> float | None:
        return SCALE if self.cache.itemsize == 1 else None

    def cut(self, packed: Any) -> list[Any]:
        starts = [sum(self.sizes[:count]) for count in range(4)]
        return [packed[:, starts[at] : starts[at + 1]].reshape(-1, *each) for at, each in enumerate(self.members)]


MODELS = {
    "Qwen3-8B": Model(4096, ((32, 128), (8, 128), (8, 128))),
    "Qwen3-32B": Model(5120, ((64, 128), (8, 128), (8, 128))),
    "Qwen3-30B-A3B, fp8": Model(2048, ((32, 128), (4, 128), (4, 128)), torch.float8_e4m3fn),
    "Gemma 4": Model(5376, ((32, 256), (16, 256), (16, 256)), spec=RopeSpec(256), normalises_v=True),
    "DeepSeek-V3": Model(
        1536, ((128, 192), (1, 512), (1, 64)), spec=RopeSpec(64, pairing="adjacent", placement="trailing")
    ),
}


def _ours(package: Any, backend: str, model: Model, packed: Any, cache: Any, *rest: Any) -> tuple[Any, Any]:
    slots, positions, _, *gains = rest
    xs, by = model.cut(packed), (slots, model.spec, positions)
    if model.is_latent:
        return package.cache.write_mla(*xs, cache, *by, weight=gains[1], backend=backend)
    options = {"k_scale": model.scale, "v_scale": model.scale, "backend": backend}
    norm = QkNorm(*gains, values=model.normalises_v)
    return package.cache.write(*xs, cache, None, *by, norm=norm, **options)[::2]


def _plain(xp: Any, model: Model, packed: Any, positions: Any, table: Any, *gains: Any) -> tuple[Any, ...]:
    """As engines write it, with a table of cos and then sin. It returns q, and the two parts of a row."""
    (q, first, second), row, pairs = model.cut(packed), table[positions][:, None], model.spec.rotary_dim // 2
    rotate = functools.partial(peers.textbook, cos=row[..., :pairs], sin=row[..., pairs:], spec=model.spec, xp=xp)
    first = peers.rms_norm(first, gains[1], xp)
    if model.is_latent:
        q, second = rotate([q, second])
        return q, first, second
    second = peers.rms_norm(second, 1, xp) if model.normalises_v else second
    return *rotate([peers.rms_norm(q, gains[0], xp), first]), second


@triton.jit
def _store(parts: tl.tuple, steps: tl.tuple, cache: tl.tensor, slots: tl.tensor, SIZES: tl.constexpr) -> None:
    """The cache write that follows Inductor's code. `SIZES` is the heads and the two widths."""
    token, head = tl.program_id(0), tl.arange(0, SIZES[0])[:, None]
    row = cache + (tl.load(slots + token) * SIZES[0] + head) * (SIZES[1] + SIZES[2])
    for part in tl.static_range(2):
        channel = tl.arange(0, SIZES[1 + part])[None, :]
        value = tl.load(parts[part] + token * steps[part] + head * SIZES[1 + part] + channel)
        if cache.dtype.element_ty.is_fp8():
            value = value.to(tl.float32) * steps[2]
        tl.store(row + part * SIZES[1] + channel, value)


def _inductor(model: Model) -> Callable[..., tuple[Any, Any]]:
    torch.compiler.reset()
    options: Any = {"combo_kernels": True, "assert_indirect_indexing": False}  # Like vLLM's, it joins q's and k's.
    compiled = torch.compile(functools.partial(_plain, torch, model), dynamic=False, fullgraph=True, options=options)

    def step(packed: Any, cache: Any, slots: Any, *rest: Any) -> tuple[Any, Any]:
        q, first, second = compiled(packed, *rest)
        steps, sizes = (first.stride(0), second.stride(0), 1 / SCALE), (*first.shape[1:], second.shape[2])
        _store[(len(slots),)]((first, second), steps, cache, slots, sizes)
        return q, cache

    return step


def _xla(model: Model, packed: Any, cache: Any, slots: Any, *rest: Any) -> tuple[Any, Any]:
    q, *parts = _plain(jnp, model, packed, *rest)
    rows = jnp.concatenate(parts, -1).reshape(len(q), *cache.shape[2:])
    rows = rows if model.scale is None else jnp.clip(rows.astype(jnp.float32) / model.scale, -448, 448)
    return q, cache.at[jnp.divmod(slots, PAGE)].set(rows.astype(cache.dtype), unique_indices=True)


class _Work:
    """A step takes a packed product, a cache in vLLM's layout, and `rest`. It returns q and the cache."""

    def __init__(self, model: Model, tokens: int) -> None:
        self.model, self.x = model, noise(tokens, model.depth)
        (_, q_width), (heads, first), (_, second) = model.members
        self._shape = max(64, 2 * tokens // PAGE), PAGE, *[heads] * (not model.is_latent), first + second
        angles = torch.arange(CONTEXT)[:, None] * torch.tensor(model.spec.inv_freq)
        slots, positions = torch.randperm(self._shape[0] * PAGE)[:tokens], torch.randint(CONTEXT, (tokens,))
        table = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
        self.rest = [each.to(self.x.device) for each in (slots, positions, table)]
        self.rest += [1 + noise(width) / 4 for width in (q_width, first)]

    def cache(self, framework: str) -> Any:
        if framework == "torch":
            return self.x.new_zeros(self._shape, dtype=self.model.cache)
        return jnp.zeros(self._shape, str(self.model.cache).removeprefix("torch."))

    def given(self, framework: str, *first: torch.Tensor) -> Sequence[Any]:
        every = [*first, *self.rest]
        return every if framework == "torch" else to_jax([x if x.is_floating_point() else x.int() for x in every])

    def steps(self, framework: str) -> dict[str, Callable[..., tuple[Any, Any]]]:
        if framework == "torch":
            ours = functools.partial(_ours, torch_rope, "triton", self.model)
            return {"the compiler's": _inductor(self.model), "ours": ours}
        ours = functools.partial(_ours, jax_rope, "pallas", self.model)
        return {"the compiler's": functools.partial(_xla, self.model), "ours": ours}

    def checker(self, packed: torch.Tensor) -> Callable[[Any], None]:
        exact, cache = replace(self.model, cache=torch.float32), self.cache("torch").float()
        q, cache = _ours(torch_rope, "torch", exact, packed.float(), cache, *self.rest)
        wanted = q, cache / (self.model.scale or 1)
        return within(wanted, _FP8 if self.model.scale else PEER, lambda outs: [out.float() for out in outs])


def _layers(step: Any, caches: Sequence[Any], x: Any, weights: Sequence[Any], idle: Any, *rest: Any) -> Any:
    """Returns the caches, the first q, and what keeps a compiler from dropping a product. `step` may be None."""
    qs, after = list[Any](), list[Any]()
    for cache, into, out in zip(caches, weights[::2], weights[1::2], strict=True):
        packed = x @ into.T
        q, cache = (packed, cache) if step is None else step(packed, cache, *rest)
        x = (idle if step is None else q.reshape(idle.shape)) @ out.T
        qs, after = [*qs, q], [*after, cache]
    return after, qs[0], (x, qs if step is None else None)


class _Replay:
    """One replay of a chain of layers. It returns the first layer's q and cache."""

    def __init__(self, framework: str, step: Any, work: _Work, given: Sequence[Any], bare: Any = None) -> None:
        self.bare, self._given, self._caches = bare, given, [work.cache(framework) for _ in range(LAYERS)]
        self._run: Any = functools.partial(_layers, step)
        if framework == "torch":
            results = [self._run(self._caches, *given)]
            replay = timer.graphed(lambda: results.append(_layers(step, self._caches, *given)), 1)
            self._run = lambda *_: replay() or results[-1]
        else:
            self._run = jax.jit(self._run, donate_argnums=0, compiler_options=_ON_CUBLAS)

    def __call__(self) -> tuple[Any, Any]:
        self._caches, q, _ = self._run(self._caches, *self._given)
        return q, self._caches[0]


@functools.lru_cache(1)
def _weights(model: Model, framework: str) -> Sequence[Any]:
    shapes = [(sum(model.sizes), model.depth), (model.depth, model.sizes[0])] * LAYERS
    weights = (noise(*shape) * shape[1] ** -0.5 for shape in shapes)
    return [weight if framework == "torch" else to_jax([weight])[0] for weight in weights]


def decode(framework: str, name: str, tokens: int, target: float) -> list[Contender]:
    """For `added_times`."""
    work, weights = _Work(MODELS[name], tokens), _weights(MODELS[name], framework)
    x, idle, *rest = work.given(framework, work.x, noise(tokens, work.model.sizes[0]))
    check, given = work.checker(work.x @ torch.from_dlpack(weights[0]).T), (x, weights, idle, *rest)
    bare = _Replay(framework, None, work, given)
    return [
        Contender(who, _Replay(framework, step, work, given, bare), check, target if who == "ours" else None)
        for who, step in work.steps(framework).items()
    ]


def added_times(calls: Sequence[Any], repeats: int) -> list[timer.Timing]:
    """What each step adds to a layer of the chain that has only the products."""
    bare, *timings = timer.kernel_times([calls[0].bare, *calls], repeats, chain=LAYERS)
    if bare.median >= min(each.median for each in timings):
        raise RuntimeError("the products alone took longer than with a step, so they are not the same products")
    return [
        replace(each, **{name: round(getattr(each, name) - bare.median, 2) for name in ("median", "low", "high")})
        for each in timings
    ]


def prefill(framework: str, name: str, tokens: int, target: float) -> list[Contender]:
    """The step alone, beside a copy of the packed array."""
    work = _Work(MODELS[name], tokens)
    given = work.given(framework, packed := noise(tokens, sum(work.model.sizes)))

    def threaded(step: Any) -> Callable[[], Any]:
        cache, step = work.cache(framework), step if framework == "torch" else jax.jit(step, donate_argnums=1)

        def call() -> tuple[Any, Any]:
            nonlocal cache
            q, cache = step(given[0], cache, *given[1:])
            return q, cache

        return call

    check, steps = work.checker(packed), work.steps(framework).items()
    others = [Contender(who, threaded(step), check, target if who == "ours" else None) for who, step in steps]
    return [Contender("copy", packed.neg, None), *others]


def eager(tokens: int, target: float) -> list[Contender]:
    work = _Work(model := MODELS["Qwen3-8B"], tokens)
    packed, (slots, positions, _, *gains) = noise(tokens, sum(model.sizes)), work.rest
    (q, k, v), cache, by, norm = model.cut(packed), work.cache("torch"), (model.spec, positions), QkNorm(*gains)
    return [
        Contender("rms_norm_apply", lambda: torch_rope.rms_norm_apply((q, k), gains, *by, layout="thd"), None),
        Contender(
            "cache.write",
            lambda: torch_rope.cache.write(q, k, v, cache, None, slots, *by, norm=norm)[::2],
            work.checker(packed),
            target,
        ),
    ]
