"""A few blocks of a diffusers transformer, and their step on one image of 1024 px or one video of 12,000 tokens."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_rope._commands import steps
from torch_rope._commands.steps import Step

_BLOCKS, _TEXT, _SIDE = 6, 512, 64
_FRAMES, _HEIGHT, _WIDTH = 10, 30, 40  # of a video, in patches
_DEPTHS = ("num_layers", "num_single_layers", "n_layers")
Inputs = dict[str, Any]


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(1, *shape, dtype=torch.bfloat16)


def _image(config: Any, shrink: int) -> Inputs:
    side, text, axes = _SIDE // shrink, _TEXT // shrink, len(config.axes_dims_rope)
    ids = torch.cartesian_prod(*map(torch.arange, (1, side, side, 1)[:axes])).float()
    return {
        "hidden_states": _noise(side * side, config.in_channels),
        "encoder_hidden_states": _noise(text, config.joint_attention_dim),
        "img_ids": ids,
        "txt_ids": torch.zeros(text, axes),
        "img_shapes": [[(1, side, side)]],
    }


def _video(config: Any, shrink: int) -> Inputs:
    return {
        "hidden_states": _noise(config.in_channels, _FRAMES, _HEIGHT // shrink * 2, _WIDTH // shrink * 2),
        "encoder_hidden_states": _noise(_TEXT // shrink, config.get("text_dim") or config.text_embed_dim),
        "encoder_attention_mask": torch.ones(1, _TEXT // shrink, dtype=torch.bool),
        "encoder_hidden_states_image": _noise(257, config.image_dim) if config.get("image_dim") else None,
    }


def _ltx2(config: Any, shrink: int) -> Inputs:
    height, width, text = _HEIGHT // shrink, _WIDTH // shrink, _TEXT // shrink
    captions = config.caption_channels if config.use_prompt_embeddings else None
    return {
        "hidden_states": _noise(_FRAMES * height * width, config.in_channels),
        "audio_hidden_states": _noise(text, config.audio_in_channels),
        "encoder_hidden_states": _noise(text, captions or config.cross_attention_dim),
        "audio_encoder_hidden_states": _noise(text, captions or config.audio_cross_attention_dim),
        "sigma": torch.ones(1),
        "num_frames": _FRAMES,
        "height": height,
        "width": width,
        "audio_num_frames": text,
    }


def _z_image(config: Any, shrink: int) -> Inputs:
    latents = _noise(config.in_channels, 1, 2 * _SIDE // shrink, 2 * _SIDE // shrink)
    return {"x": [*latents], "t": torch.ones(1), "cap_feats": [*_noise(_TEXT // shrink, config.cap_feat_dim)]}


INPUTS: dict[str, Callable[[Any, int], Inputs]] = {
    "FluxTransformer2DModel": _image,
    "Flux2Transformer2DModel": _image,
    "ChromaTransformer2DModel": _image,
    "LongCatImageTransformer2DModel": _image,
    "OvisImageTransformer2DModel": _image,
    "QwenImageTransformer2DModel": _image,
    "WanTransformer3DModel": _video,
    "ChronoEditTransformer3DModel": _video,
    "HunyuanVideoTransformer3DModel": _video,
    "LTX2VideoTransformer3DModel": _ltx2,
    "ZImageTransformer2DModel": _z_image,
}


def shortened(values: Mapping[str, Any]) -> dict[str, Any]:
    """With few blocks, of each kind in the whole model's proportion."""
    if (kind := values["_class_name"]) not in INPUTS:
        raise ValueError(f"there are no inputs to time a {kind} with, only these: {', '.join(INPUTS)}")
    import diffusers

    defaults = inspect.signature(getattr(diffusers, kind).__init__).parameters
    depths = {name: values.get(name, defaults[name].default) for name in _DEPTHS if name in defaults}
    share = min(1, _BLOCKS / sum(depths.values()))
    return {**values} | {name: min(depth, max(1, round(depth * share))) for name, depth in depths.items()}


def build(values: Mapping[str, Any], device: str, shrink: int = 1) -> tuple[Any, Inputs]:
    """The model in bfloat16, and its inputs. `shrink` makes those small enough to test."""
    import diffusers

    with torch.device(device):
        model = getattr(diffusers, values["_class_name"]).from_config({**values})
        inputs = INPUTS[values["_class_name"]](model.config, shrink) | {"timestep": torch.ones(1)}
        if model.config.get("guidance_embeds"):
            inputs["guidance"] = torch.ones(1)
        if pooled := model.config.get("pooled_projection_dim"):
            inputs["pooled_projections"] = _noise(pooled)
    for weight in model.parameters():  # The tables are buffers, and stay as they are.
        weight.data = weight.data.bfloat16()
    taken = inspect.signature(model.forward).parameters
    return model, {name: value for name, value in inputs.items() if name in taken}


def step(model: Any, inputs: Inputs, compiled: bool, train: bool = False) -> Step:
    """Compiling changes the model for good."""
    if compiled:
        model.compile_repeated_blocks(fullgraph=True)
    if train:
        return steps.training(model, lambda it: it(**inputs, return_dict=False)[0][0].float().square().mean(), False)
    return torch.no_grad()(lambda: model(**inputs, return_dict=False)[0])
