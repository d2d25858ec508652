"""Each row of the manual's table of models, beside what that model's own layer hands to attention."""

import re
import sys

import pytest
import torch

import torch_rope
from shared_specs import QkNorm, RopeSpec, Tables
from tests.machine import DEVICE, ROOT

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

_TABLE = (ROOT / "docs/qkv.md").read_text(encoding="utf-8").split("## The call for each model")[1].split("\n## ")[0]
CALLS = dict(re.findall(r"^\| (?!Model )(.+?) \| (?:`(.+?)`|None)", _TABLE, re.M))
# The model type, the type of layer, or None for one that does not rotate, and settings that a released model has.
LAYERS = {
    "Qwen3.5, Qwen3-Next": ("qwen3_5_text", "full_attention", {}),
    "Gemma 3n": ("gemma3n_text", "sliding_attention", {}),
    "Gemma 4, sliding": ("gemma4_text", "sliding_attention", {"attention_k_eq_v": True}),
    "Gemma 4, global": ("gemma4_text", "full_attention", {"attention_k_eq_v": True}),
    "Llama 4, with a spec": ("llama4_text", "chunked_attention", {}),
    "Llama 4, without": ("llama4_text", None, {"floor_scale": 2}),
    "MiMo-V2": ("mimo_v2_flash", "sliding_attention", {}),
    "SmolLM3": ("smollm3", None, {}),
    "gpt-oss": ("gpt_oss", "full_attention", {}),
    "OLMo 3": ("olmo3", "full_attention", {}),
    "nanochat": ("nanochat", "any", {}),
}


def test_every_row_is_run():
    assert {*LAYERS, "LTX-2"} == set(CALLS)


def _own_heads(config, at):
    """Layer `at` of the real model, its input, and the q, k and v that it attends with."""
    from transformers import AttentionInterface

    from tests.integrations.transformers.test_from_hf import tiny_model

    model, seen = tiny_model(config).to(DEVICE), {}
    layer = next(each for name, each in model.named_modules() if name.endswith(f"layers.{at}.self_attn"))

    def attend(module, q, k, v, *_, **__):
        seen.setdefault(module, (q, k, v))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2), None

    AttentionInterface.register("recording", attend)
    layer.config._attn_implementation_internal = "recording"
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: seen.update(x=args[0] if args else kwargs["hidden_states"]), with_kwargs=True
    )
    for weight in layer.parameters():
        if weight.ndim == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model(torch.arange(12, device=DEVICE).view(2, 6), use_cache=False)
    return layer, seen["x"], seen[layer]


@torch.no_grad()
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_transformers(name):
    from transformers import CONFIG_MAPPING

    from tests.integrations.transformers import sweep

    model_type, kind, settings = LAYERS[name]
    config = sweep.tiny_config(CONFIG_MAPPING[model_type])
    config.update(settings)
    specs = [RopeSpec.from_hf(config, layer=at) for at in range(config.num_hidden_layers)]
    at = specs.index(None) if kind is None else 0 if kind == "any" else config.layer_types.index(kind)
    layer, x, wanted = _own_heads(config, at)

    linears = [each for each in (layer.q_proj, layer.k_proj, layer.v_proj) if each is not None]
    weights, positions = [each.weight for each in linears], torch.arange(6, device=DEVICE)
    if name == "MiMo-V2":
        weights[2] = weights[2] * config.attention_value_scale
    wq, wk = (getattr(getattr(layer, each, None), "weight", None) for each in ("q_norm", "k_norm"))
    names = {"wq": wq, "wk": wk, "eps": config.rms_norm_eps, "biases": [each.bias for each in linears]}
    names |= {"config": config, "positions": positions, "torch": torch, "QkNorm": QkNorm}
    keywords = eval(f"dict({CALLS[name]})", names) | {"heads": wanted[0].shape[1], "kv_heads": wanted[1].shape[1]}
    by = specs[at], specs[at] and positions
    found = torch_rope.qkv.project(x, weights, *by, layout="bhsd", backend="torch", **keywords)
    packed = torch.cat(
        [torch.nn.functional.linear(x, *each) for each in zip(weights, names["biases"], strict=True)], -1
    )
    keywords.pop("bias", None)
    for outs in (found, torch_rope.qkv.split(packed, *by, layout="bhsd", backend="triton", **keywords)):
        torch.testing.assert_close(outs[:3], wanted, atol=2e-5 * wanted[0].abs().max(), rtol=0)


@torch.no_grad()
@pytest.mark.diffusers
def test_a_layer_of_ltx2(monkeypatch):
    from tests.integrations.diffusers import tiny

    model, inputs = tiny.build("ltx2_split")
    layer, seen = model.transformer_blocks[0].attn1, {}
    host = sys.modules[type(layer).__module__]
    monkeypatch.setattr(host, "dispatch_attention_fn", lambda q, *_, **__: (seen.setdefault("q", q), q)[1])
    layer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    tiny.output(model, inputs)

    cos, sin = (table.transpose(1, 2) for table in seen["query_rotary_emb"])
    names = {"q": layer.to_q(seen["hidden_states"]).unflatten(-1, (layer.heads, -1)), "cos": cos, "sin": sin}
    names |= {"wq": layer.norm_q.weight, "eps": layer.norm_q.eps, "width": layer.head_dim}
    found = eval(CALLS["LTX-2"], names | {"rms_norm_apply": torch_rope.rms_norm_apply, "Tables": Tables})
    torch.testing.assert_close(found, seen["q"])
