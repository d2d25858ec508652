"""Compiles the Triton kernels for a GPU that need not be there. Run without TRITON_INTERPRET."""

import collections
import contextlib
import dataclasses
import itertools
import json
import math
import re
import sys
import warnings
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import torch_rope
from shared_specs import ContextParallel, RopeSpec, Tables, UnsupportedError
from shared_specs._backends import Obstacle
from shared_specs._parallel import SPLITS
from shared_specs._testing.cases import CASES
from tests import launches, sanitize
from tests.backends import Torch
from tests.machine import SHARED_MEMORY
from tests.runtime.torch_side import fused
from tests.tables import EVERY_FORM, WITH_AXES
from torch_rope._ops.positions import kernel as positions
from torch_rope._runtime import backends
from torch_rope._runtime.launch import OPTIONS, Launch


def _older_than(capability):
    return lambda device, major: Obstacle("the GPU is too old") if capability < 10 * major else None


@contextlib.contextmanager
def compiling(capability, skipped=()):
    """Calls on the Triton backend compile their kernels, and add them to a list instead of running them."""
    kernels, driver = [], mock.Mock()  # Triton asks no more of a driver than its GPU, until a launch.
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)

    def compile_only(launch, tensors, *_):
        if launch.kernel.fn.__name__ not in skipped:
            kernels.append(launch.kernel.warmup(grid=(1,), **launch.fitted(tensors)))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(Launch, "__call__", compile_only),
        mock.patch.object(backends, "device_obstacle", return_value=None),
        mock.patch.object(backends, "capability_obstacle", _older_than(capability)),
        mock.patch.object(backends, "is_hopper", return_value=capability == 90),
        mock.patch.object(backends, "shared_memory", return_value=SHARED_MEMORY[capability]),
    ):
        yield kernels


def _rotation(case, dtype, capability, **options):
    xs = [torch.empty(shape, dtype=dtype) for shape in case.shapes()]
    given = torch.empty(case.position_shape(), dtype=getattr(torch, case.position_dtype))
    with compiling(capability) as kernels:
        torch_rope.apply(xs, case.spec, given, layout=case.layout, backend="triton", **options)
    return kernels[0]


def store_widths(capability):
    """For each case, the widths in bits of its stores to global memory."""
    found = {}
    for index, (name, case) in enumerate(CASES.items()):
        dtype = (torch.bfloat16, torch.float16, torch.float32)[index % 3]
        ptx = _rotation(case, dtype, capability, inplace=index % 4 == 3).asm["ptx"]
        stores = re.findall(r"st\.global(?:\.v(\d))?\.b(\d+)", ptx)
        found[name] = sorted({int(count or 1) * int(bits) for count, bits in stores})
    return found


def table_kernels(capability):
    with compiling(capability) as kernels:
        for case in EVERY_FORM[::3] + WITH_AXES[::3]:
            xs, tables, rows = case.inputs()
            x, *tables = map(torch.tensor, (xs[0], *tables))
            options = {**case.options, "rows": None if rows is None else torch.tensor(rows), "backend": "triton"}
            (torch_rope.apply_cos_sin if len(tables) == 2 else torch_rope.apply_angles)(x, *tables, **options)
    return [len(kernel.asm["cubin"]) for kernel in kernels]


def shallow_product(capability):
    """It has one step in depth, and loads tables in its epilogue."""
    x, table = torch.zeros(1, 256, 64, dtype=torch.bfloat16), torch.zeros(256, 128)
    with compiling(capability) as kernels:
        tables = Tables(table, table, rotary_dim=256)
        torch_rope.qkv.project(x, x.new_zeros(1024, 64), tables, heads=2, kv_heads=1, backend="triton")
    return [kernel.name for kernel in kernels]


def kernels_for_a_second_length(capability):
    """How many kernels each operation compiles, forward and backward, for one length and then for another."""
    found = {}
    for name, operation in fused.OPERATIONS.items():
        with compiling(capability) as kernels:
            for length in (36, 100):
                tensors = operation.tensors(length, "cpu")
                fused.with_gradients(operation.call(*tensors, torch.arange(length), "triton"), tensors)
                found.setdefault(name, []).append(len({kernel.hash for kernel in kernels}))
    return found


def kernels_for_many_lengths(capability):
    cases = (
        dataclasses.replace(CASES["qwen2-vl"], batch=batch, length=length, layout=layout)
        for batch in (1, 3)
        for length in (1, *range(100, 165))
        for layout in ("bshd", "bhsd")
    )
    return len({_rotation(case, torch.bfloat16, capability).hash for case in cases})


def _kernels_of(calls, capability, tokens, offset=0, skipped=()):
    with compiling(capability, skipped) as kernels:
        for call in calls:
            sizes = [[each or tokens for each in operand.shape] for operand in call.operands]
            dtypes = [getattr(torch, operand.dtype) for operand in call.operands]
            flat = [
                torch.zeros(offset + math.prod(size), dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=True)
            ]
            tensors = [each[offset:].view(size) for each, size in zip(flat, sizes, strict=True)]
            with contextlib.suppress(*[UnsupportedError] * (capability < 90)):
                call.both_ways(Torch("triton"), tensors, lambda out, _: out.detach())
    return kernels


def most_shared_memory(capability):
    """For each kernel, over the awkward calls and the largest blocks."""
    mla = RopeSpec(128, placement="trailing")
    calls = [call for part in sanitize.PARTS.values() for call, _ in part]
    streams = [(8, "float32"), (8, "float16"), (7, "float16"), (4, "float32"), (4, "bfloat16")]
    calls += [launches.mhc(step, n, 1024, dtype) for n, dtype in streams for step in ("hyper_connect", "advance")]
    calls += [launches.norm(RopeSpec(width), [(None, 2, width)], "float32") for width in (256, 8192)]
    calls += [launches.norm(RopeSpec(128), [(None, 128, 128)], "float32", across_heads=True)]
    calls += [launches.rotation(RopeSpec(32768, pairing="adjacent_to_half"), [(None, 1, 32768)], "float32")]
    calls += [launches.project_q(mla, 4, 256, 1536, quantised=quantised) for quantised in (False, True)]
    found = collections.Counter()
    for kernel in _kernels_of(calls, capability, 256):
        found[kernel.name] = max(found[kernel.name], kernel.metadata.shared)
    return found


def fused_lane_sums(capability):
    """For each kernel, how often it fuses a product into an addition with another lane's value."""
    calls = [call for call, _ in sanitize.PARTS["block"] + sanitize.PARTS["steps"]]
    calls += [launches.norm(RopeSpec(6), [(None, 3, 15)]), launches.mhc("hyper_connect", 2, 6)]
    found = collections.Counter()
    for kernel in _kernels_of(calls, capability, 5, offset=1):
        shuffled = set(re.findall(r"shfl\.sync\.bfly\.b32\s+(%\w+)", kernel.asm["ptx"]))
        found[kernel.name] += len(shuffled & set(re.findall(r"fma\.rn\.f32.*, (%\w+);", kernel.asm["ptx"])))
    return found


def kernels_seen_by_a_hook(capability):
    names = set()
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.add(fn.name)
    _kernels_of([call for part in sanitize.PARTS.values() for call, _ in part], capability, 5, skipped=names)
    _kernels_of([launches.mhc("coefficients", 4, 4096)], capability, 8192, skipped=names)  # Few tokens skip a kernel.
    positions_kernels(capability)
    return sorted(names)


def positions_kernels(capability):
    out, integers = torch.empty(9, dtype=torch.int32), torch.zeros(3, dtype=torch.int64)
    sizes = []
    for split, (offset, cu) in itertools.product(SPLITS, [(0, None), (integers, None), (integers[1:], integers)]):
        arguments = positions.bind(out, offset, cu, ContextParallel(3, 1, split))
        with compiling(capability):
            sizes.append(
                len(positions.rope_positions.warmup(*arguments, grid=(1,), num_warps=8, **OPTIONS).asm["cubin"])
            )
    return sizes


if __name__ == "__main__":
    warnings.filterwarnings("error", "(?is).*(fusion|FMA|deprecated|cannot compile)")
    print(json.dumps(globals()[sys.argv[1]](int(sys.argv[2]))))
