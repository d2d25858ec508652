import json
import re
import sys
from unittest import mock

import pytest
import torch
import transformers

from shared_specs._testing.timing import Timing
from tests.machine import DEVICE
from torch_rope.__main__ import main
from torch_rope._commands import configs, language, steps, timing
from torch_rope.integrations.transformers import patch

_SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 16, "num_hidden_layers": 24}
_QWEN = {"model_type": "qwen3", "vocab_size": 151936, "pad_token_id": 151643, **_SIZES}
_FLUX = {"_class_name": "FluxTransformer2DModel"}


def _written(folder, values, name="config.json"):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_text(values if isinstance(values, str) else json.dumps(values))
    return str(path)


def _error(capsys, model):
    assert main(["time", model]) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n"), error[:7]) == ("", 1, "error: ")
    return error


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("{", "is not valid JSON"),
        ({"hidden_size": 8}, "neither transformers' model_type nor diffusers' _class_name"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "repository is never run"),
        ({"model_type": "vit"}, "no language model"),
        ({"_class_name": "UNet2DModel"}, "no inputs to time a UNet2DModel"),
        (_QWEN | {"hidden_size": "wide"}, "hidden_size"),
        (_QWEN, "needs an NVIDIA GPU"),
    ],
)
def test_a_bad_config_or_no_gpu_gets_one_line(tmp_path, capsys, monkeypatch, values, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert message in _error(capsys, _written(tmp_path, values))


def test_a_missing_config_gets_one_line(tmp_path, capsys):
    for path in (tmp_path, tmp_path / "absent", "absent.json"):
        assert f"there is no config at {path}" in _error(capsys, str(path))
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert "the Hub gave no config" in _error(capsys, "nobody/nothing")


@pytest.mark.parametrize(("library", "values"), [("transformers", _QWEN), ("diffusers", _FLUX)])
def test_a_missing_library_gets_one_line(tmp_path, capsys, monkeypatch, library, values):
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install {library}" in _error(capsys, _written(tmp_path, values))


def test_a_folder_gives_its_model_or_its_pipelines_transformer(tmp_path):
    assert configs.read(_written(tmp_path, _QWEN)) == configs.read(str(tmp_path)) == _QWEN
    _written(tmp_path, _FLUX, "transformer/config.json")
    assert configs.read(str(tmp_path)) == _FLUX


@pytest.mark.download
def test_a_name_fetches_only_the_config(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert configs.read("HuggingFaceTB/SmolLM2-135M-Instruct")["hidden_size"] == 576
    assert [each.name for each in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_no_code_that_a_config_names_is_run(tmp_path):
    _written(tmp_path, "raise SystemExit('the repository ran')", "mine.py")
    named = {"auto_map": {"AutoModel": "mine.Model"}, "_attn_implementation_internal": "somebody/kernel"}
    text = _SIZES | named | {"attn_implementation": "somebody/kernel"}
    values = configs.read(_written(tmp_path, {"model_type": "gemma3", "text_config": text} | named))
    assert values == {"model_type": "gemma3", "text_config": _SIZES}
    model = language.build(language.shortened(values), "meta")
    assert (type(model), model.config._attn_implementation) == (transformers.Gemma3TextModel, "sdpa")


@pytest.mark.parametrize(
    ("values", "layers"),
    [
        (_QWEN, 4),
        ({"model_type": "gemma3", "text_config": _SIZES | {"sliding_window": 4}}, 6),
        pytest.param({"model_type": "phi3", **_SIZES}, 4, marks=pytest.mark.exhaustive),
    ],
)
def test_few_layers_at_real_width_repeat_their_steps(values, layers):
    model = language.build(language.shortened(values), DEVICE)
    assert (len(model.layers), model.embed_tokens.weight.shape) == (layers, (language.VOCABULARY, 32))
    patched = steps.twin(model)
    assert patch(patched, backend="torch").patched
    tokens = language.random_tokens(2, 8, DEVICE)
    for make in (language.decoding, language.training):
        stock, ours = make(model, tokens, compiled=False), make(patched, tokens, compiled=False)
        wanted = stock().clone()
        assert torch.equal(stock(), wanted)
        assert (ours() - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize(
    ("patched", "wanted"),
    [
        (Timing(900, 890, 910), "saving 10.0% (8.1% to 11.9%): faster"),
        (Timing(985, 975, 995), "saving 1.5% (-0.5% to 3.5%): a tie"),
        (Timing(1100, 1090, 1110), "saving -10.0% (-12.1% to -7.9%): slower"),
    ],
)
def test_a_saving_within_the_spread_is_a_tie(patched, wanted):
    assert timing.outcome(Timing(1000, 990, 1010), patched).endswith(wanted)


@pytest.fixture
def briefly(monkeypatch):
    """On any device, with few tokens and rounds."""
    for name, value in {"_device": lambda: DEVICE, "_ROUNDS": 2, "_TRAINING": (2, 8), "_DECODING": (2, 8)}.items():
        monkeypatch.setattr(timing, name, value)
    monkeypatch.setattr(language, "LAYERS", 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--train"]])
@pytest.mark.parametrize("kind", ["qwen3", "mistral"])
def test_the_whole_command(tmp_path, capsys, briefly, kind, options):
    values = _QWEN | {"model_type": kind}
    assert main(["time", _written(tmp_path, values), *options]) == 0, capsys.readouterr().err
    out = capsys.readouterr().out
    assert re.search(r"attn: .* runs on the", out)
    assert re.findall(r"^(\w+): stock \S+ ms, patched \S+ ms, saving", out, re.M) == ["eager", "compiled"]


@pytest.mark.filterwarnings("ignore:rope-kernels patched nothing")
def test_a_model_without_a_rotation_is_not_timed(tmp_path, capsys, briefly):
    assert main(["time", _written(tmp_path, {"model_type": "gpt2", "n_embd": 8, "n_head": 1})]) == 0
    assert capsys.readouterr().out.endswith("there is nothing to time.\n")
