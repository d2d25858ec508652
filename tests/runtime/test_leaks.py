"""Many calls with changing lengths and specs leave the host's memory and the device's as they were."""

import gc
import json
import mmap
import sys
from pathlib import Path

import pytest

from shared_specs import RopeSpec
from tests.launches import KERNELS
from tests.machine import DEVICE, run

ROUNDS = 3126  # of 32 calls
# How much each may grow over the last 50,000 calls. One object kept for each new spec would be 1,563.
ALLOWED = {"objects": 1000, "host bytes": 8 * 2**20, "device bytes": 2**16, "compiles": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("framework", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in KERNELS])
def test_100_000_calls_leave_memory_flat(framework):
    """In a process of its own, where nothing else allocates."""
    report = json.loads(run(sys.executable, "-m", "tests.runtime.test_leaks", framework))
    print(report)
    assert report["calls"] >= 100_000
    assert all(report["end"][name] - report["middle"][name] <= limit for name, limit in ALLOWED.items()), report


class TorchCalls:
    """No spec comes twice, and no length. By the middle, every cache has filled and is turning over."""

    def __init__(self):
        import torch
        import triton

        import torch_rope

        self.torch, self.rope, self.compiles = torch, torch_rope, []
        self.buffer = torch.zeros(2**14, 2, 32, dtype=torch.bfloat16, device=DEVICE)
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: self.compiles.append(None)

    def round(self, index):
        spec, options = RopeSpec(16, 1000.0 + index), {"layout": "thd", "backend": "triton"}
        for turn in range(4):
            length = 2 + (4 * index + turn) * 7919 % 16381
            x, positions = self.buffer[:length], self.rope.make_positions(length, offset=index, device=DEVICE)
            for call in range(7):
                yield self.rope.apply(x, spec, positions, inplace=call == 0, **options)
            yield (out := self.rope.apply(x.requires_grad_(turn == 0), spec, positions, **options))
            if turn == 0:
                out.backward(out)

    def device_bytes(self):
        self.torch.cuda.synchronize()
        return self.torch.cuda.memory_allocated()


class JaxCalls:
    """JAX compiles for each length and spec, so a few take turns. Each spec is a new object, equal to an old one."""

    def __init__(self):
        import jax

        import jax_rope

        self.jax, self.rope, self.compiles = jax, jax_rope, []
        self.inputs = [(jax.numpy.zeros((n, 2, 32), "bfloat16"), jax.numpy.arange(n)) for n in (2, 37, 100, 1000)]
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: self.compiles.append(None) if "compile" in event else None
        )

    def round(self, index):
        spec = RopeSpec(16, 1000.0 + index % 3)
        for x, positions in self.inputs * 8:
            yield self.rope.apply(x, spec, positions, layout="thd", backend=KERNELS["jax"].name)

    def device_bytes(self):
        self.jax.block_until_ready(list(self.round(0)))
        return self.jax.local_devices()[0].memory_stats()["bytes_in_use"]


def measure(calls):
    report = {"calls": 0}
    for name, rounds in (("middle", range(ROUNDS // 2)), ("end", range(ROUNDS // 2, ROUNDS))):
        report["calls"] += sum(1 for index in rounds for _ in calls.round(index))
        gc.collect()
        report[name] = {
            "device bytes": calls.device_bytes(),
            "objects": sys.getallocatedblocks(),
            "host bytes": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
            "compiles": len(calls.compiles),
        }
    return report


if __name__ == "__main__":
    print(json.dumps(measure({"torch": TorchCalls, "jax": JaxCalls}[sys.argv[1]]())))
