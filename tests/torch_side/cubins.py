"""Compiles the Triton kernels for a GPU that need not be there. Run without TRITON_INTERPRET."""

import collections
import contextlib
import dataclasses
import itertools
import json
import math
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from shared_specs import RopeSpec
from shared_specs._ops import tables as table_rules
from shared_specs._parallel import SPLITS, ContextParallel
from shared_specs._rotation import decode
from shared_specs._testing.cases import CASES
from tests import launches, sanitize
from tests.backends import Torch
from tests.tables import EVERY_FORM, WITH_AXES
from tests.torch_side import fused
from torch_rope._ops.positions import kernel as positions
from torch_rope._ops.rotate import kernel as rotate
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import launch


@contextlib.contextmanager
def target(capability):
    """A driver that names a GPU, which is all that Triton asks of it until a launch."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield


def compile_case(case, dtype, capability, *, inplace=False, backward=False):
    xs = tuple(torch.empty(shape, dtype=dtype) for shape in case.shapes())
    given = torch.empty(case.position_shape(), dtype=getattr(torch, case.position_dtype))
    rotation = decode(case.spec._keys[0])
    rotation = rotation.transposed if backward else rotation
    return compile_call(xs, (given,), rotation, case.layout, capability, inplace)


def compile_call(xs, sources, rotation, layout, capability, inplace=False):
    return _compile(rotate.plan(xs, xs, sources, rotation.key, layout, inplace), xs, xs, sources, capability)


def _compile(launcher, ins, outs, sources, capability):
    with target(capability):
        return launcher.kernel.warmup(*launcher.bind(ins, outs, sources, None), grid=(1,), **launcher.options)


@contextlib.contextmanager
def compiling(capability):
    """Calls on the Triton backend compile their kernels, and add them to a list instead of running them."""
    kernels = []
    with (
        mock.patch.object(launch.Launcher, "__call__", lambda *call: kernels.append(_compile(*call, capability))),
        mock.patch.object(_dispatch, "device_obstacle", return_value=None),
    ):
        yield kernels


def report(capability):
    """For each case, the size of its cubin, and the widths in bits of its stores to global memory."""
    found = {}
    for index, (name, case) in enumerate(CASES.items()):
        dtype = (torch.bfloat16, torch.float16, torch.float32)[index % 3]
        kernel = compile_case(case, dtype, capability, inplace=index % 4 == 3, backward=capability == 80)
        stores = re.findall(r"st\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
        found[name] = [len(kernel.asm["cubin"]), sorted({int(count or 1) * int(bits) for count, bits in stores})]
    return found


def table_kernels(capability):
    sizes = []
    for case in EVERY_FORM[::3] + WITH_AXES[::3]:
        xs, tables, rows = case.inputs()
        sources = tuple(torch.tensor(source) for source in (*tables, rows) if source is not None)
        form = (case.pairing, case.spec.placement, 1.0, case.options.get("axes"), False)
        rotation = decode(table_rules.rotation_key(len(tables), case.spec.rotary_dim, *form)[0]).transposed
        kernel = compile_call((torch.tensor(xs[0]),), sources, rotation, case.case.layout, capability)
        sizes.append(len(kernel.asm["cubin"]))
    return sizes


def fused_kernels(capability):
    """The names of the kernels that each operation compiles, forward and backward, at two lengths."""
    found = {}
    for name, operation in fused.OPERATIONS.items():
        with compiling(capability) as kernels:
            for length in (36, 100):
                tensors = operation.tensors(length, "cpu")
                fused.with_gradients(operation.call(*tensors, torch.arange(length), "triton"), tensors)
        found[name] = sorted({kernel.hash: kernel.name for kernel in kernels}.values())
    return found


def _kernels_of(calls, capability, tokens, offset=0):
    with compiling(capability) as kernels:
        for call in calls:
            sizes = [[each or tokens for each in operand.shape] for operand in call.operands]
            dtypes = [getattr(torch, operand.dtype) for operand in call.operands]
            flat = [
                torch.zeros(offset + math.prod(size), dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=True)
            ]
            tensors = [each[offset:].view(size) for each, size in zip(flat, sizes, strict=True)]
            call.both_ways(Torch("triton"), tensors, lambda out, _: out.detach())
    return kernels


def most_shared_memory(capability):
    calls = [launches.mhc("hyper_connect", 8, 1024, dtype) for dtype in ("float32", "float16")]
    calls += [launches.norm(RopeSpec(width), [(None, 2, width)], "float32") for width in (256, 8192)]
    return max(kernel.metadata.shared for kernel in _kernels_of(calls, capability, 256))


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
    _kernels_of([call for part in sanitize.PARTS.values() for call, _ in part], capability, 5)
    positions_kernels(capability)
    return sorted(names)


def kernels_for_many_lengths(capability):
    cases = (
        dataclasses.replace(CASES["qwen2-vl"], batch=batch, length=length, layout=layout)
        for batch in (1, 3)
        for length in (1, *range(100, 165))
        for layout in ("bshd", "bhsd")
    )
    return len({compile_case(case, torch.bfloat16, capability).hash for case in cases})


def positions_kernels(capability):
    out, integers = torch.empty(9, dtype=torch.int32), torch.zeros(3, dtype=torch.int64)
    sizes = []
    for split, (offset, cu) in itertools.product(SPLITS, [(0, None), (integers, None), (integers[1:], integers)]):
        arguments = positions.bind(out, offset, cu, ContextParallel(3, 1, split))
        with target(capability):
            sizes.append(len(positions.rope_positions.warmup(*arguments, grid=(1,), num_warps=8).asm["cubin"]))
    return sizes


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](int(sys.argv[2]))))
