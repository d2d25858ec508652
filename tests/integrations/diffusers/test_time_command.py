import json
import re

import pytest

from tests.integrations.diffusers.tiny import FAMILIES
from tests.machine import DEVICE
from torch_rope.__main__ import main
from torch_rope._commands import diffusion, steps, timing
from torch_rope.integrations.diffusers import patch

pytestmark = pytest.mark.diffusers
_CONFIGS = {name: config | {"_class_name": kind} for name, (kind, config, _) in FAMILIES.items()}
_CONFIGS["wan from an image"] = _CONFIGS["wan"] | {"image_dim": 8, "added_kv_proj_dim": 32}
_CONFIGS["flux with guidance"] = _CONFIGS["flux"] | {"guidance_embeds": True}
_CONFIGS["hunyuan_video with guidance"] = _CONFIGS["hunyuan_video"] | {"guidance_embeds": True}


@pytest.mark.parametrize("name", [name for name, each in _CONFIGS.items() if each["_class_name"] in diffusion.INPUTS])
def test_each_family_takes_its_inputs(name):
    stock, inputs = diffusion.build(diffusion.shortened(_CONFIGS[name]), DEVICE, shrink=16)
    patched = steps.twin(stock)
    assert patch(patched, backend="torch").patched
    wanted, found = (diffusion.step(each, inputs, compiled=False)()[0].float() for each in (stock, patched))
    assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert diffusion.step(patched, inputs, compiled=False, train=True)().isfinite().all()


def test_few_blocks_keep_their_proportion():
    flux = {"_class_name": "FluxTransformer2DModel"}
    assert diffusion.shortened(flux) == flux | {"num_layers": 2, "num_single_layers": 4}


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--train"]])
def test_the_whole_command(tmp_path, capsys, monkeypatch, options):
    monkeypatch.setattr(timing, "_device", lambda: DEVICE)
    monkeypatch.setattr(timing, "_ROUNDS", 2)
    monkeypatch.setattr(diffusion, "_SIDE", 4)
    (tmp_path / "config.json").write_text(json.dumps(_CONFIGS["qwen"]))
    assert main(["time", str(tmp_path), *options]) == 0, capsys.readouterr().err
    out = capsys.readouterr().out
    assert "attn: the norm with the rotation runs on the" in out
    assert re.findall(r"^(\w+): stock \S+ ms, patched \S+ ms, saving", out, re.M) == ["eager", "compiled"]
