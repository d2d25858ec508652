"""What runs beside the model, in whichever process an engine keeps it."""

import json
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


class Probe:
    """Tensors change in place, so captured graphs see the change. Results can be written as JSON."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    @torch.inference_mode()
    def randomise(self) -> None:
        """The engines' dummy weights are too small for attention to matter."""
        for name, weight in self._model.named_parameters():
            seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            mean, deviation = (1, 1 / 8) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)
            weight.data.normal_(mean, deviation, generator=seeded)
        self.wait()

    @torch.inference_mode()
    def reverse_rotation(self) -> None:
        """Negates the sines of the table, which all layers share. A second call undoes it."""
        (table,) = (buffer for name, buffer in self._model.named_buffers() if name.endswith(".cos_sin_cache"))
        table[:, table.shape[1] // 2 :].neg_()
        self.wait()

    def gpu(self) -> str:
        return torch.cuda.get_device_name()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def watch(self) -> None:
        self._profiler = profile(activities=[ProfilerActivity.CUDA])
        self._profiler.start()
        # The profiler can miss the first kernels after it starts.
        torch.zeros(1, device="cuda")
        self.wait()
        time.sleep(0.02)

    def watched(self) -> dict[str, Any]:
        """What the GPU has run since `watch`, inside graphs too."""
        self.wait()
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:  # A trace is much quicker to read than the profiler's events.
            self._profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
        return summarise([event for event in events if event.get("cat") == "kernel"])


def summarise(kernels: list[dict[str, Any]]) -> dict[str, Any]:
    """How long any kernel ran, and each one's launches and time. Kernels overlap under dependent launch."""
    busy = end = 0.0
    launches: dict[str, int] = {}
    microseconds: dict[str, float] = {}
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):
        name, finish = kernel["name"][:100], kernel["ts"] + kernel["dur"]
        busy += max(0, finish - max(end, kernel["ts"]))
        end = max(end, finish)
        launches[name] = launches.get(name, 0) + 1
        microseconds[name] = microseconds.get(name, 0) + kernel["dur"]
    return {"busy": busy, "launches": launches, "microseconds": microseconds}
