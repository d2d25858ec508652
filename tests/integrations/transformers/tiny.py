"""Tiny random models of any transformers family. Heads keep their real width, so rotary settings stay as they are."""

import copy
import inspect
import re

import torch
from transformers import PreTrainedConfig

HEADS, VOCABULARY, TOKENS = 2, 320, 6

_WIDTHS = ("hidden_size", "n_embd", "d_model", "embed_dim", "dim")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "attention_heads", "n_heads", "encoder_num_attention_heads")
_DEPTHS = re.compile(r"(\w+_)?(num_(hidden_|encoder_|decoder_)?layers|n_layers?)|depth|(en|de)coder_layers")
# What every other size becomes, if it is larger.
_LIMITS = {
    r"\w*(attention_heads|key_value_heads|kv_heads|n_heads?|num_heads|query_groups)": HEADS,
    r"\w*vocab\w*size\w*": VOCABULARY,
    r"\w*(intermediate|ffn|mlp|ff|lora|inner)_?\w*(size|dim|rank)\w*|d_ff": 32,
    r"\w*(per_tok|per_token|top_?k)|num_selected_experts|moe_k": 2,
    r"\w*_experts": 4,
    r"n_group|topk_group|num_expert_groups|first_k_dense_replace": 1,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
}


def shrink(config, shrink_nested):
    """The arguments of a small config like `config`."""
    settings = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
    for name in (*PreTrainedConfig().to_dict(), "stage_names", "out_indices", "out_features"):
        settings.pop(name, None)
    before = copy.deepcopy(settings)
    for name, value in before.items():
        if isinstance(getattr(config, "__dict__", {}).get(name), PreTrainedConfig):
            settings[name] = shrink_nested(vars(config)[name])
        elif type(value) is int:
            settings[name] = _smaller(name, value)
    width, heads = (
        next((name for name in names if type(before.get(name)) is int), None) for names in (_WIDTHS, _HEADS)
    )
    if width and heads:
        for name in _WIDTHS:
            if type(before.get(name)) is int:
                settings[name] = before[name] // before[heads] * settings[heads]
        _follow_the_width(settings, before, before[width], settings[width])
    _keep_each_kind_of_layer(settings, before)
    if (
        "num_key_value_heads" in settings
        and "kv_lora_rank" not in settings
        and before["num_key_value_heads"] != before.get(heads)
    ):
        settings["num_key_value_heads"] = 1
    return settings


def _follow_the_width(settings, before, old, new):
    """Adapters and heads repeat the model's width under names of their own."""
    for name, value in before.items():
        if value == old and re.search("in_dim|input_size", name):
            settings[name] = new
        elif isinstance(value, dict) and value.get("condition_dim") == old:
            settings[name].condition_dim = new


def _smaller(name, value):
    if name.endswith(("_token_id", "_token_index")):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 50
    if _DEPTHS.fullmatch(name):
        return min(value, 2)
    return next((min(value, limit) for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), value)


def _keep_each_kind_of_layer(settings, before):
    depth = before.get("num_hidden_layers")
    per_layer = [name for name, value in before.items() if isinstance(value, list) and len(value) == depth]
    kinds = before.get("layer_types") or before.get("layers_block_type")
    if not per_layer:
        return
    firsts = {kinds.index(kind) for kind in kinds} if kinds else {0}
    kept = sorted(firsts if len(firsts) > 1 else {0, depth - 1})
    settings["num_hidden_layers"] = len(kept)
    for name in per_layer:
        settings[name] = [
            _smaller(name, each) if type(each) is int else each for each in (before[name][i] for i in kept)
        ]
    if isinstance(before.get("per_layer_config"), dict):
        by_layer = {int(index): value for index, value in before["per_layer_config"].items()}
        settings["per_layer_config"] = {
            new: {name: _smaller(name, value) if type(value) is int else value for name, value in by_layer[old].items()}
            for new, old in enumerate(kept)
            if old in by_layer
        }


def build(model_class, config):
    """Every parameter is random, because some start at zero and would hide the attention."""
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                noise = torch.randn_like(parameter)
                parameter.copy_(
                    noise * parameter.shape[-1] ** -0.5
                    if parameter.ndim == 2
                    else parameter.nan_to_num(0, 0, 0).clamp(-3, 3) + noise / (10 if parameter.ndim < 2 else 50)
                )
    return model


def _first(config, *names, default=None):
    value = next((getattr(config, name) for name in names if getattr(config, name, None) is not None), default)
    return value[0] if isinstance(value, (list, tuple)) else value


def likely_inputs(model):
    """Yields keyword arguments that the model's `forward` may take, the likeliest first."""
    config, names = model.config, list(inspect.signature(model.forward).parameters)
    random = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=random)

    if "input_ids" in names:
        ids = torch.randint(3, 16, (2, TOKENS), generator=random)
        extra = {"use_cache": False} if "use_cache" in names else {}
        yield {"input_ids": ids, **extra, **({"decoder_input_ids": ids} if "decoder_input_ids" in names else {})}
    patch, channels = _first(config, "patch_size"), _first(config, "in_channels", "num_channels", default=3)
    if grid := next((name for name in names if "grid_thw" in name), None):
        frames = _first(config, "temporal_patch_size", default=1)
        for shape in ((channels * frames * patch * patch,), (channels, patch, patch), (channels * patch * patch,)):
            yield {names[0]: noise(24, *shape), grid: torch.tensor([[1, 4, 6]])}
    if names[0] in ("pixel_values", "hidden_states", "x") and patch:
        for side in (4 * patch, _first(config, "image_size", default=4 * patch)):
            sizes = {"image_sizes": torch.tensor([[side, side]])} if "image_sizes" in names else {}
            yield {names[0]: noise(1, channels, side, side), **sizes}
    if names[0] == "input_features":
        bins = _first(config, "num_mel_bins", "feature_projection_input_dim", "input_dim", "feature_size", default=80)
        yield {"input_features": noise(2, bins, 64)}
        yield {"input_features": noise(2, 64, bins)}
    if names[0] == "input_values":
        yield {"input_values": noise(2, 4000)}
        yield {"input_values": noise(2, 1, 8000)}
    for name in ("inputs_embeds", "hidden_states"):
        if name in names:
            yield {name: noise(2, TOKENS, _first(config, *_WIDTHS))}
