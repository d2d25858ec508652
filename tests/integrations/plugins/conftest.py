import logging
import os
import sys

import pytest

import torch_rope


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The plugin is on, Triton is interpreted, and the engines stay off the network and out of the home folder."""
    assert "vllm" not in sys.modules, "test each engine in a process of its own"
    folder = tmp_path_factory.mktemp("engine")
    settings = {"ROPE_KERNELS_PLUGIN": "1", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    settings |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    settings |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setenv("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT", str(folder)))
        yield folder


@pytest.fixture
def log(caplog, monkeypatch):
    """The plugins' lines. A filter takes them, because vLLM removes the handlers of its loggers."""
    from torch_rope.integrations import _serving  # It loads the compiler, whose settings are made by now.

    lines = []
    _serving._log_once.cache_clear()
    for name in ("vllm.rope_kernels", "sglang.rope_kernels"):
        caplog.set_level(logging.INFO, name)
        monkeypatch.setattr(logging.getLogger(name), "filters", [lambda record: lines.append(record.getMessage())])
    return lines


@pytest.fixture
def writes(monkeypatch):
    """The shape of q in each call of `cache.write`, to tell the plugin's results from the engine's."""
    shapes, write = [], torch_rope.cache.write

    def recorded(q, *args, **options):
        shapes.append(q.shape)
        return write(q, *args, **options)

    monkeypatch.setattr(torch_rope.cache, "write", recorded)
    return shapes
