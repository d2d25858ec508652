"""Calls that between them launch every kernel, in either framework and with any number of tokens."""

import dataclasses
from typing import NamedTuple

import numpy as np

from shared_specs import ContextParallel, MhcSpec, QkNorm, Tables, reference
from tests.backends import Jax, Torch, noise
from tests.machine import GPU

KERNELS = {"torch": Torch("triton"), "jax": Jax("pallas" if GPU else "interpret")}
_MHC = MhcSpec(iterations=3)


class Operand(NamedTuple):
    shape: tuple  # with None for the tokens
    dtype: str
    scale: float = 1.0  # For integers, the bound.

    def values(self, tokens, seed):
        shape = [tokens if size is None else size for size in self.shape]
        if self.dtype == "int32":
            return np.random.default_rng(seed).integers(0, self.scale, shape, np.int32)
        return noise(*shape, seed=seed) * np.float32(self.scale)


@dataclasses.dataclass(frozen=True)
class Call:
    run: object  # of a package, the variables, the constants and `backend`. It returns a sequence.
    variables: list
    constants: tuple = ()
    slack: float = 4e-6  # the error beyond one rounding, as a share of the largest result
    quantised: bool = False  # Then it returns the fields of an `Mxfp8` in "thd".
    backward: bool = True

    @property
    def operands(self):
        return [*self.variables, *self.constants]

    def both_ways(self, backend, arrays, gradient_for):
        """The results, and then the variables' gradients. `gradient_for` takes a result and its number."""
        variables, constants = arrays[: len(self.variables)], arrays[len(self.variables) :]

        def forward(*variables):
            return list(self.run(backend.package, *variables, *constants, backend=backend.name))

        if not self.backward:
            return forward(*variables)
        if isinstance(backend, Torch):
            import torch

            outs = forward(*(each.requires_grad_() for each in variables))
            return [*outs, *torch.autograd.grad(outs, variables, list(map(gradient_for, outs, range(len(outs)))))]
        import jax

        outs, back = jax.vjp(forward, *variables)
        return [*outs, *back(list(map(gradient_for, outs, range(len(outs)))))]

    def numpy(self, backend, outs):
        if not self.quantised:
            return [backend.numpy(out) for out in outs]
        both = reference.mxfp8.Mxfp8(*map(backend.bytes, outs), 0)
        return [both.dequantize("rowwise"), both.dequantize("columnwise")]


def _positions(spec, batched):
    shape = (spec._axis_count, *[1] * batched, None) if spec.axes else (None,)
    return Operand(shape, "int32", 2**31 - 1)


def _fields(both):
    return both.rowwise, both.rowwise_scales, both.columnwise, both.columnwise_scales


def rotation(spec, shapes, dtype="bfloat16", layout="thd", **options):
    def run(on, *arrays, backend):
        return on.apply(arrays[:-1], spec, arrays[-1], layout=layout, backend=backend, **options)

    variables = [Operand(shape, dtype) for shape in shapes]
    return Call(run, variables, [_positions(spec, layout != "thd")], backward=not options.get("inplace"))


def tables(function, shape, table, dtype="bfloat16", **options):
    """A `table` whose rows are not the tokens is read through `rows`."""
    count = 2 if function == "apply_cos_sin" else 1

    def run(on, x, *sources, backend):
        rows = sources[count] if len(sources) > count else None
        return [getattr(on, function)(x, *sources[:count], rows=rows, layout="thd", backend=backend, **options)]

    rows = [] if None in table else [Operand((None,), "int32", table[0])]
    constants = [Operand(table, "float32", 1 / 4)] * count + rows
    return Call(run, [Operand(shape, dtype)], constants, backward=not options.get("inplace"))


def batch_positions(length):
    """Its tokens are batch rows, each with an offset."""

    def run(on, offset, backend):
        return [on.make_positions(length, offset=offset)]

    return Call(run, [], [Operand((None,), "int32", 2**30)], slack=0, backward=False)


def pack_positions(size, split):
    """Its tokens are sequences, some of them empty. Padding follows the last."""

    def run(on, lengths, backend):
        cu = (lengths.cumsum(0) - lengths[0]) * size
        cp = ContextParallel(size, size - 1, split)
        return [on.make_positions(3 * len(lengths) + 1, offset=lengths[1:], cu_seqlens=cu, cp=cp)]

    return Call(run, [], [Operand((None,), "int32", 4)], slack=0, backward=False)


def norm(spec, shapes, dtype="bfloat16", across_heads=False):
    def run(on, *arrays, backend):
        xs, weights = arrays[: len(shapes)], arrays[len(shapes) : -1]
        return on.rms_norm_apply(
            xs, weights, spec, arrays[-1], across_heads=across_heads, layout="thd", backend=backend
        )

    weights = [Operand((heads * width if across_heads else width,), "float32") for _, heads, width in shapes]
    variables = [Operand(shape, dtype) for shape in shapes] + weights
    return Call(run, variables, [_positions(spec, False)], slack=1e-4)


def qkv(spec, heads, kv_heads, width, dtype="bfloat16", order="blocked", norm=None):
    """`norm` is None, "per head" or "across"."""

    def run(on, packed, *rest, backend):
        given = QkNorm(*rest[:2], across_heads=norm == "across") if norm else None
        options = {"heads": heads, "kv_heads": kv_heads, "norm": given, "order": order, "layout": "thd"}
        return on.qkv.split(packed, spec, rest[-1], backend=backend, **options)

    weights = [Operand((width * (count if norm == "across" else 1),), "float32") for count in (heads, kv_heads) if norm]
    variables = [Operand((None, (heads + 2 * kv_heads) * width), dtype), *weights]
    return Call(run, variables, [_positions(spec, False)], slack=1e-4)


def front_end(spec, heads, kv_heads, width, dtype="bfloat16", norm=None, factor=None, **options):
    """`norm` holds a `QkNorm`'s options, and `factor` is a number or "per token". `spec` may be None."""

    def run(on, packed, *rest, backend):
        given = None if norm is None else QkNorm(*rest[:2], **norm)
        keywords = {"heads": heads, "kv_heads": kv_heads, "head_dim": width, "norm": given, "layout": "thd"}
        keywords |= {"q_factor": rest[2 * (norm is not None)] if factor == "per token" else factor}
        return on.qkv.split(packed, spec, spec and rest[-1], backend=backend, **keywords, **options)

    values = 0 if options.get("k_is_v") else options.get("v_dim") or width
    channels = (heads * (2 if options.get("gate") else 1) + kv_heads) * width + kv_heads * values
    variables = [Operand((None, channels), dtype)] + [Operand((width,), "float32")] * (2 * (norm is not None))
    constants = [Operand((None,), "float32")] * (factor == "per token") + ([_positions(spec, False)] if spec else [])
    return Call(run, variables, constants, slack=1e-4)


def tables_by_head(shape, pairs, dtype="bfloat16", has_norm=False, **options):
    def run(on, x, *rest, backend):
        given = Tables(*rest[-2:], rotary_dim=2 * pairs, per_head=True, **options)
        if has_norm:
            return [on.rms_norm_apply(x, rest[0], given, across_heads=True, layout="thd", backend=backend)]
        return [on.apply(x, given, layout="thd", backend=backend)]

    variables = [Operand(shape, dtype)] + [Operand((shape[1] * shape[2],), "float32")] * has_norm
    return Call(run, variables, [Operand((*shape[:2], pairs), "float32", 1 / 4)] * 2, slack=1e-4)


def join(spec, heads, width, text):
    """The stream of `text` tokens comes last, and does not rotate."""

    def run(on, *arrays, backend):
        streams, norms = (arrays[:3], arrays[3:6]), [QkNorm(*arrays[6:8])] * 2
        return on.qkv.join(streams, [spec, None], [arrays[-1], None], norm=norms, layout="thd", backend=backend)

    variables = [Operand((tokens, count, width), "bfloat16") for tokens in (None, text) for count in (heads, 1, 1)]
    return Call(run, variables + [Operand((width,), "float32")] * 2, [_positions(spec, False)], slack=1e-4)


def project_qkv(spec, heads, kv_heads, width, depth, three=False, bias=False, norm=False, **options):
    rows = [count * width for count in (heads * (2 if options.get("gate") else 1), kv_heads, kv_heads)]
    rows = rows if three else [sum(rows)]
    options |= {"heads": heads, "kv_heads": kv_heads, "layout": "thd"}

    def run(on, x, *rest, backend):
        weights, biases = (
            each if three else each[0] if each else None
            for each in (rest[: len(rows)], rest[len(rows) : len(rows) * (1 + bias)])
        )
        given = QkNorm(*rest[-3:-1]) if norm else None
        return on.qkv.project(
            x, weights, spec, rest[-1], bias=biases or None if three else biases, norm=given, backend=backend, **options
        )

    variables = [Operand((None, depth), "bfloat16"), *[Operand((count, depth), "bfloat16", 1 / 16) for count in rows]]
    variables += [Operand((count,), "bfloat16") for count in rows if bias] + [Operand((width,), "float32")] * (2 * norm)
    return Call(run, variables, [_positions(spec, False)], slack=2e-2)


def _slots(positions, first):
    """One for each token, counting up from `first`."""
    return (0 * positions.reshape(-1, positions.shape[-1])[0] + 1).cumsum(0) + (first - 1)


def write(
    spec, heads, widths, pages, cache="bfloat16", first=0, shared=False, across_heads=False, values=False, **options
):
    """`pages` is the first two dimensions of a cache, with None for as many as there are tokens."""

    def run(on, q, k, v, q_weight, k_weight, scale, positions, k_cache, v_cache=None, *, backend):
        more = {"k_scale": abs(scale) + 1, "v_scale": 0.5} if "float8" in cache else {}
        more |= {"norm": QkNorm(q_weight, k_weight, across_heads=across_heads, values=values), "backend": backend}
        found = on.cache.write(q, k, v, k_cache, v_cache, _slots(positions, first), spec, positions, **more, **options)
        return [each for each in found if each is not None]

    sizes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    rows = (heads[1], pages[1]) if options.get("cache_layout") == "hnd" else (pages[1], heads[1])
    operands = [Operand((None, *size), "bfloat16") for size in sizes]
    operands += [Operand((widths[0] * (count if across_heads else 1),), "float32") for count in heads]
    operands += [Operand((heads[1],), "float32"), _positions(spec, False)]
    operands += [Operand((pages[0], *rows, width), cache) for width in ([sum(widths)] if shared else widths)]
    return Call(run, operands, slack=1e-4, backward=False)


def write_mla(spec, heads, width, latent, pages, cache="bfloat16", first=0):
    def run(on, q, latent, k_rope, cache, weight, positions, backend):
        slots = _slots(positions, first)
        return on.cache.write_mla(q, latent, k_rope, cache, slots, spec, positions, weight=weight, backend=backend)

    operands = [Operand((None, *size), "bfloat16") for size in ((heads, width), (latent,), (spec.rotary_dim,))]
    operands += [Operand((*pages, latent + spec.rotary_dim), cache), Operand((latent,), "float32")]
    return Call(run, operands, [_positions(spec, False)], slack=1e-4, backward=False)


def shift(spec, shape, cache="bfloat16", first=0, source=None, **options):
    """`first` and `source` are the first slots that are written and read."""

    def run(on, k_cache, offsets, backend):
        slots, read = _slots(offsets, first), None if source is None else _slots(offsets, source)
        return [on.cache.shift(k_cache, slots, spec, offsets, source=read, backend=backend, **options)]

    return Call(run, [Operand(shape, cache)], [_positions(spec, False)], backward=False)


def split_kv(spec, heads, width, v_dim, dtype="bfloat16"):
    def run(on, kv, k_rope, positions, backend):
        return on.mla.split_kv(kv, k_rope, spec, positions, v_dim=v_dim, layout="thd", backend=backend)

    variables = [Operand((None, heads, width), dtype), Operand((None, 1, spec.rotary_dim), dtype)]
    return Call(run, variables, [_positions(spec, False)])


def project_q(spec, heads, width, depth, dtype="bfloat16", quantised=False):
    def run(on, x, weight, positions, backend):
        options = {"heads": heads, "quantize": "both" if quantised else None, "layout": "thd", "backend": backend}
        query = on.mla.project_q(x, weight, spec, positions, **options)
        return _fields(query) if quantised else [query]

    variables = [Operand((None, depth), dtype), Operand((heads * width, depth), dtype, 1 / 16)]
    slack = 1 / 8 if quantised else 1e-2  # Neighbouring codes are up to an eighth apart.
    return Call(run, variables, [_positions(spec, False)], slack, quantised, backward=not quantised)


def quantize(shape, which="both", dtype="bfloat16"):
    def run(on, x, backend):
        return [field for field in _fields(on.mxfp8.quantize(x, which, backend=backend)) if field is not None]

    return Call(run, [Operand(shape, dtype)], slack=0, quantised=which == "both", backward=False)


def blocked_project_q(spec, heads, width, depth, which="both"):
    def run(on, x, weight, positions, backend):
        options = {"heads": heads, "quantize": which, "scale_layout": "blocked", "layout": "thd", "backend": backend}
        return [
            field for field in _fields(on.mla.project_q(x, weight, spec, positions, **options)) if field is not None
        ]

    return dataclasses.replace(project_q(spec, heads, width, depth), run=run, backward=False)


def blocked_quantize(shape, which="both", dtype="bfloat16"):
    def run(on, x, backend):
        found = on.mxfp8.quantize(x, which, axis=0, scale_layout="blocked", backend=backend)
        return [field for field in _fields(found) if field is not None]

    return Call(run, [Operand(shape, dtype)], slack=0, backward=False)


def mhc(step, streams, width, dtype="bfloat16"):
    logits, x = streams * (streams + 2), Operand((None, streams, width), dtype)
    weight = Operand((logits, streams * width), "float32", (streams * width) ** -0.5 / 4)
    parameters = [weight, Operand((3,), "float32", 1 / 4), Operand((logits,), "float32", 1 / 4)]
    line, matrix = Operand((None, streams), "float32"), Operand((None, streams, streams), dtype)
    variables = {
        "hyper_connect": [x, *parameters],
        "advance": [x, *parameters, Operand((width,), "float32", 1 / 2)],
        "coefficients": [x, *parameters],
        "aggregate": [x, line],
        "combine": [x, Operand((None, width), dtype), line, matrix, Operand((width,), "float32")],
        "sinkhorn": [matrix],
    }

    def run(on, first, *rest, backend):
        layer = [lambda gathered: gathered] if step == "hyper_connect" else []
        spec = [] if step in ("aggregate", "combine") else [_MHC]
        out = getattr(on.mhc, step)(first, *layer, *rest, *spec, backend=backend)
        return out if step == "coefficients" else [out]

    def chain(on, x, *rest, backend):
        options = {"gain": rest[3], "backend": backend}
        line, carry = on.mhc.enter(x, *rest[:3], _MHC, **options)
        line, carry = on.mhc.advance(carry, line, *rest[:3], _MHC, **options)
        return [on.mhc.leave(carry, line, backend=backend)]

    return Call(chain if step == "advance" else run, variables[step], slack=3e-2)
