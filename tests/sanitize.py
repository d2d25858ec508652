"""Runs every kernel on awkward shapes under `compute-sanitizer`: `python -m tests.sanitize`.

Each tool, framework and part has its own process. It fails on any error, and if a kernel was never launched.
"""

import argparse
import contextlib
import faulthandler
import itertools
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from shared_specs import RopeSpec, mrope_axes
from tests import launches
from tests.machine import ROOT

TOOLS = {"memcheck": ["--padding", "1024"], "racecheck": []}
_OPTIONS = {
    "--report-api-errors": "no",  # The frameworks probe the driver with calls that may fail.
    "--target-processes": "application-only",  # Its children are compilers, which launch nothing.
    "--error-exitcode": "1",
    "--print-limit": "100",
}
# A caching allocator would hide an overrun inside its own large block.
_ENVIRONMENT = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer=",  # no trial launches, no CUDA graphs
}

_DEEPSEEK = RopeSpec(64, pairing="adjacent_to_half", placement="trailing")
_ODD = RopeSpec(6, placement="trailing")
_AXES = RopeSpec(24, pairing="half_to_adjacent", axes=mrope_axes([2, 5, 5], "interleaved"))

# Each row holds a call and its number of tokens.
PARTS = {
    "rotation": [
        (launches.rotation(_DEEPSEEK, [(4, None, 12, 192)], layout="bshd"), 1),
        (launches.rotation(_ODD, [(None, 7, 13), (None, 3, 11)], "float16"), 37),
        (launches.rotation(RopeSpec(88), [(None, 16, 88), (None, 3, 96)]), 37),
        (launches.rotation(_AXES, [(2, 5, None, 40)], "float32", "bhsd"), 19),
        (launches.rotation(RopeSpec(72), [(3, 7, None, 72), (3, 1, None, 72)], layout="bhsd"), 5),
        (launches.rotation(RopeSpec(88, pairing="adjacent"), [(2, 2, None, 88)], "float16", "bhsd"), 37),
        (launches.rotation(RopeSpec(72), [(None, 1, 72)]), 37),
        (launches.rotation(RopeSpec(20), [(None, 4, 80)]), 37),
        (launches.rotation(RopeSpec(72, pairing="adjacent_to_half"), [(None, 9, 72), (None, 2, 72)], "float32"), 37),
        (launches.tables("apply_cos_sin", (None, 5, 96), (None, 48), rotary_dim=96), 37),
        (launches.tables("apply_cos_sin", (None, 3, 26), (3, 20), rotary_dim=20, pairing="adjacent"), 19),
        (launches.tables("apply_angles", (None, 3, 80), (5, 36), "float32", rotary_dim=72), 37),
    ],
    "fused": [
        (launches.norm(RopeSpec(48), [(None, 7, 96)]), 37),
        (launches.norm(_AXES, [(None, 3, 42)], "float32"), 131),
        (launches.split_kv(_DEEPSEEK, 7, 224, 96), 37),
        (launches.split_kv(_ODD, 3, 12, 5, "float32"), 19),
        (launches.project_q(_DEEPSEEK, 3, 192, 72), 131),
        (launches.project_q(_DEEPSEEK, 3, 192, 72, "float16", quantised=True), 35),
        (launches.quantize((None, 3, 32)), 37),
        (launches.quantize((None, 96), "rowwise", "float32"), 45),
        (launches.quantize((None, 7), "columnwise", "float16"), 70),
        (launches.blocked_project_q(_DEEPSEEK, 3, 192, 72), 131),
        (launches.blocked_quantize((None, 5, 32)), 161),
        (launches.blocked_quantize((None, 160), "rowwise", "float32"), 128),
        (launches.blocked_quantize((None, 7), "columnwise", "float16"), 70),
    ],
    "qkv": [
        (launches.qkv(RopeSpec(72), 6, 3, 72, order="grouped"), 37),
        (launches.qkv(_ODD, 5, 2, 14, "float32", norm="per head"), 19),
        (launches.qkv(RopeSpec(64), 12, 5, 96, norm="across"), 37),
        (launches.norm(RopeSpec(128), [(None, 40, 128)], across_heads=True), 35),
        (launches.join(RopeSpec(48, pairing="adjacent"), 3, 72, 5), 37),
    ],
    "front ends": [
        (launches.front_end(RopeSpec(64), 5, 1, 72, norm={}, factor="per token", gate="per_head"), 37),
        (launches.front_end(_ODD, 6, 2, 14, "float32", gate="per_group", v_dim=10, order="grouped"), 19),
        (launches.front_end(None, 3, 3, 40, norm={"values": True}, factor=0.5, k_is_v=True), 37),
        (launches.tables_by_head((None, 5, 80), 36), 37),
        (launches.tables_by_head((None, 3, 64), 32, has_norm=True), 37),
        (launches.write(RopeSpec(64), (6, 2), (72, 40), (3, 4), first=-1, values=True, q_factor=0.5), 15),
    ],
    "product": [
        (launches.project_q(_DEEPSEEK, 3, 192, 128), 131),
        (launches.project_q(_DEEPSEEK, 3, 128, 64, quantised=True), 160),
        (launches.project_qkv(RopeSpec(64, pairing="adjacent"), 3, 1, 64, 320, order="grouped", bias=True), 131),
        (launches.project_qkv(RopeSpec(64), 3, 1, 128, 64, three=True, bias=True, norm=True), 264),
    ],
    # The first slot is padding, and the last ones are past the end.
    "cache": [
        (launches.write(RopeSpec(128), (6, 2), (128, 128), (3, 4), "float8_e4m3fn", -1, shared=True), 15),
        (launches.write(_AXES, (5, 3), (40, 22), (7, 10), first=-1, cache_layout="hnd", return_key=True), 73),
        (launches.write_mla(_DEEPSEEK, 3, 192, 512, (3, 3), "float8_e5m2", -1), 12),
        (launches.shift(_ODD, (5, 3, 3, 26), first=-1, width=14), 18),
        (launches.shift(_ODD, (5, 3, 3, 26), "float8_e4m3fn", first=-1, source=1, width=14), 18),
    ],
    "block": [
        (launches.mhc("hyper_connect", 4, 352), 131),
        (launches.mhc("hyper_connect", 3, 7, "float32"), 5),
        (launches.mhc("advance", 4, 352), 37),
        (launches.mhc("advance", 4, 1056), 2200),
        (launches.mhc("advance", 3, 7, "float32"), 2200),
    ],
    "steps": [
        (launches.mhc("coefficients", 5, 33, "float16"), 37),
        (launches.mhc("aggregate", 3, 1100), 19),
        (launches.mhc("combine", 3, 1100), 19),
        (launches.mhc("sinkhorn", 3, 1, "float32"), 131),
    ],
}
_TORCH_ONLY = {
    "product": [  # Some processors take a second tile.
        (launches.project_qkv(_AXES, 5, 1, 256, 200, norm=True, gate="per_head"), 1500),
        (launches.project_qkv(_ODD, 3, 1, 96, 4104, three=True), 37),
        (launches.blocked_project_q(_DEEPSEEK, 3, 192, 72), 131),
    ],
    "rotation": [
        (launches.rotation(_DEEPSEEK, [(None, 12, 192), (None, 1, 64)], inplace=True), 37),
        (launches.tables("apply_cos_sin", (None, 5, 96), (None, 48), rotary_dim=96, inplace=True), 37),
        (launches.batch_positions(37), 9),
        (launches.pack_positions(3, "zigzag"), 4099),
        (launches.pack_positions(2, "contiguous"), 6),
    ],
}


def kernels_in_source(framework):
    files = (file for part in ("_ops", "_device") for file in (ROOT / f"{framework}_rope" / part).rglob("*.py"))
    return {
        name
        for file in files
        for name in re.findall(r'(?:def |jobs.run\(\s*")((?:rope|mhc|mxfp8)_\w+)', file.read_text())
    }


@contextlib.contextmanager
def recording(framework):
    """Collects the names of the kernels that are launched. A profiler cannot run beside the sanitizer."""
    if framework == "torch":
        from triton.runtime.jit import KernelInterface as owner

        attribute, name = "__getitem__", lambda kernel: kernel.fn.__name__
    else:
        from jax_rope._runtime import launch as owner

        attribute, name = "run", lambda body: body.__name__
    names, original = set(), getattr(owner, attribute)

    def record(kernel, *arguments, **options):
        names.add(name(kernel))
        return original(kernel, *arguments, **options)

    with mock.patch.object(owner, attribute, record):
        yield names


def run_part(framework, part):
    backend = launches.KERNELS[framework]
    with recording(framework) as names:
        for call, tokens in PARTS[part] + (_TORCH_ONLY.get(part, []) if framework == "torch" else []):
            arrays = [backend.array(each.values(tokens, seed), each.dtype) for seed, each in enumerate(call.operands)]
            outs = call.both_ways(backend, arrays, lambda out, _: out.detach() if framework == "torch" else out)
            call.numpy(backend, outs if call.backward or call.quantised else outs[-1:])  # This waits for the device.
    print("launched:", *sorted(names))


def _races_of_others(report):
    """How many of racecheck's errors are in cuBLAS, or in the code with which Triton starts groups of warps.

    There the idle warps read one byte between two barriers, which the first group reaches at other instructions.
    racecheck does not see that order. Triton gives the read the line of the kernel's signature, where we have no code.
    """
    source = (ROOT / "torch_rope/_ops/product/kernel.py").read_text().splitlines()
    line = source.index("def rope_project(") + 1
    excused = re.compile(rf"nvjet_.*|rope_project\+\w+ in kernel.py:{line}\b.*")
    reads = [re.findall(r"Read access at (.*)", error) for error in report.split("Error: Race")[1:]]
    return sum(bool(each) and all(map(excused.fullmatch, each)) for each in reads)


def _sanitized(tool, framework, part, seconds):
    options = ["--tool", tool, *TOOLS[tool], *itertools.chain(*_OPTIONS.items())]
    program = [sys.executable, "-m", "tests.sanitize", "--bare", framework, part, f"--timeout={seconds}"]
    command = ["timeout", "--foreground", "--signal=KILL", str(seconds + 10), "compute-sanitizer", *options, *program]
    start, environment = time.monotonic(), {**os.environ, **_ENVIRONMENT}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+).*", done.stdout)
    launched = re.search(r"^launched:(.*)", done.stdout, re.MULTILINE)
    excused = _races_of_others(done.stdout)
    clean = bool(done.returncode == bool(excused) and launched and summary and int(summary[1]) == excused)
    line = (
        f"{tool:9} {framework:5} {part:8} {time.monotonic() - start:4.0f} s  {summary[0] if summary else 'no summary'}"
    )
    line += f", {excused} of them not ours" if excused else ""
    print(line if clean else f"{line}  FAILED\n{done.stdout[:1500]}\n{done.stderr[-6000:]}", flush=True)
    return clean, set(launched[1].split() if launched else ())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in (("--tools", TOOLS), ("--frameworks", launches.KERNELS), ("--parts", PARTS)):
        parser.add_argument(option, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--bare", nargs=2, metavar=("FRAMEWORK", "PART"), help="run one part here, with no sanitizer")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each part")
    options = parser.parse_args()
    if options.bare:
        faulthandler.dump_traceback_later(options.timeout, exit=True)  # `timeout` would end only the sanitizer.
        run_part(*options.bare)
        return 0
    jobs = list(itertools.product(options.tools, options.frameworks, options.parts))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = dict(zip(jobs, pool.map(lambda job: _sanitized(*job, options.timeout), jobs), strict=True))
    passed = all(clean for clean, _ in results.values())
    for tool, framework in itertools.product(options.tools, options.frameworks):
        launched = set().union(*(results[tool, framework, part][1] for part in options.parts))
        missing = kernels_in_source(framework) - launched if set(options.parts) == set(PARTS) else set()
        print(f"{tool}, {framework}: {len(launched)} kernels", *(f"MISSING {name}" for name in sorted(missing)))
        passed &= not missing
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
