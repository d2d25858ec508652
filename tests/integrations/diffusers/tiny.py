"""diffusers' own transformers, tiny, each with its inputs. Importing this does not import diffusers."""

import functools

import torch

from tests.machine import DEVICE

BATCH, TEXT, IMAGE, WIDTH = 2, 4, 6, 16
_HEADS = {"num_attention_heads": 2, "attention_head_dim": WIDTH}
_FLUX = {**_HEADS, "in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8}
_FLUX["axes_dims_rope"] = (4, 6, 6)
_WAN = {**_HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "num_layers": 1}
_WAN["rope_max_seq_len"] = 16
_HUNYUAN = {**_HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 1, "num_refiner_layers": 1}
_HUNYUAN |= {"text_embed_dim": 8, "rope_axes_dim": (4, 6, 6)}
_LTX2 = {
    **_HEADS,
    "in_channels": 4,
    "out_channels": 4,
    "audio_in_channels": 4,
    "audio_out_channels": 4,
    "num_layers": 1,
}
_LTX2 |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8, "caption_channels": 8}
_LTX2 |= {"cross_attention_dim": 2 * WIDTH, "audio_cross_attention_dim": 16}


def _mask(length=TEXT):
    """The second sample ends in padding."""
    return torch.arange(length) < torch.tensor([[length], [length - 1]])


def _common(*shape):
    text = torch.randn(BATCH, TEXT, 8)
    return {"hidden_states": torch.randn(BATCH, *shape), "encoder_hidden_states": text, "timestep": torch.rand(BATCH)}


def _flux(**others):
    ids = {"img_ids": torch.randint(64, (IMAGE, 3)).float(), "txt_ids": torch.randint(64, (TEXT, 3)).float()}
    return _common(IMAGE, 4) | ids | others


def _flux2():
    return _flux(img_ids=torch.randint(64, (1, IMAGE, 4)), txt_ids=torch.randint(64, (1, TEXT, 4)))


def _video(**others):
    return _common(4, 2, 4, 4) | others


def _ltx2(**others):
    audio = {
        "audio_hidden_states": torch.randn(BATCH, 5, 4),
        "audio_encoder_hidden_states": torch.randn(BATCH, TEXT, 8),
    }
    sizes = {"num_frames": 1, "height": 2, "width": 3, "audio_num_frames": 5}
    return _common(IMAGE, 4) | audio | sizes | {"encoder_attention_mask": _mask().float()} | others


def _z_image():
    images, captions = [torch.randn(4, 1, 4, 4), torch.randn(4, 1, 4, 6)], [torch.randn(3, 8), torch.randn(33, 8)]
    return {"x": images, "t": torch.rand(BATCH), "cap_feats": captions}


# The class, its config, and what makes its inputs.
FAMILIES = {
    "flux": (
        "FluxTransformer2DModel",
        _FLUX | {"pooled_projection_dim": 8},
        lambda: _flux(pooled_projections=torch.randn(BATCH, 8)),
    ),
    "flux2": (
        "Flux2Transformer2DModel",
        _FLUX | {"axes_dims_rope": (4, 4, 4, 4), "timestep_guidance_channels": 8, "guidance_embeds": False},
        _flux2,
    ),
    "chroma": (
        "ChromaTransformer2DModel",
        _FLUX | {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1},
        lambda: _flux(attention_mask=_mask(TEXT + IMAGE)),
    ),
    "bria": ("BriaTransformer2DModel", _FLUX, _flux),
    "bria_fibo": (
        "BriaFiboTransformer2DModel",
        _FLUX | {"text_encoder_dim": 8},
        lambda: _flux(text_encoder_layers=list(torch.randn(2, BATCH, TEXT, 8))),
    ),
    "longcat": ("LongCatImageTransformer2DModel", _FLUX, _flux),
    "ovis": ("OvisImageTransformer2DModel", _FLUX, _flux),
    "qwen": (
        "QwenImageTransformer2DModel",
        {name: value for name, value in _FLUX.items() if name != "num_single_layers"} | {"num_layers": 2},
        lambda: _common(IMAGE, 4) | {"encoder_hidden_states_mask": _mask(), "img_shapes": [[(1, 2, 3)]] * BATCH},
    ),
    "wan": ("WanTransformer3DModel", _WAN, _video),
    "wan_vace": (
        "WanVACETransformer3DModel",
        _WAN | {"vace_layers": [0], "vace_in_channels": 4},
        lambda: _video(control_hidden_states=torch.randn(BATCH, 4, 2, 4, 4)),
    ),
    "wan_animate": (
        "WanAnimateTransformer3DModel",
        _WAN
        | {"in_channels": 12, "latent_channels": 4, "image_dim": 4, "inject_face_latents_blocks": 1}
        | {"motion_encoder_channel_sizes": {"4": 4, "8": 4}, "motion_encoder_size": 8, "motion_style_dim": 4}
        | {"motion_dim": 2, "motion_encoder_dim": 4, "face_encoder_hidden_dim": 4, "face_encoder_num_heads": 2},
        lambda: (
            _common(12, 2, 4, 4)
            | {
                "pose_hidden_states": torch.randn(BATCH, 4, 1, 4, 4),
                "face_pixel_values": torch.randn(BATCH, 3, 1, 8, 8),
            }
        ),
    ),
    "chronoedit": ("ChronoEditTransformer3DModel", _WAN, _video),
    "skyreels": ("SkyReelsV2Transformer3DModel", _WAN | {"num_frame_per_block": 2}, lambda: _common(4, 4, 2, 4)),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        _HUNYUAN | {"num_single_layers": 1, "pooled_projection_dim": 8, "guidance_embeds": False},
        lambda: _video(encoder_attention_mask=_mask(), pooled_projections=torch.randn(BATCH, 8)),
    ),
    "hunyuan_video15": (
        "HunyuanVideo15Transformer3DModel",
        _HUNYUAN | {"num_layers": 2, "text_embed_2_dim": 8, "image_embed_dim": 8, "patch_size": 2},
        lambda: _video(
            encoder_attention_mask=_mask(),
            encoder_hidden_states_2=torch.randn(BATCH, 2, 8),
            encoder_attention_mask_2=_mask(2),
            image_embeds=torch.randn(BATCH, 2, 8),
        ),
    ),
    "hunyuan_image": (
        "HunyuanImageTransformer2DModel",
        _HUNYUAN | {"num_single_layers": 1, "rope_axes_dim": (8, 8)},
        lambda: _common(4, 2, 3) | {"encoder_attention_mask": _mask()},
    ),
    "ltx2": ("LTX2VideoTransformer3DModel", _LTX2, _ltx2),
    "ltx2_split": (
        "LTX2VideoTransformer3DModel",
        _LTX2 | {"rope_type": "split", "gated_attn": True, "perturbed_attn": True},
        lambda: _ltx2(
            spatio_temporal_guidance_blocks=[0],
            perturbation_mask=torch.tensor([1.0, 0.25]),
            video_self_attention_mask=(torch.rand(BATCH, IMAGE, IMAGE) < 0.7).float(),
        ),
    ),
    "z_image": (
        "ZImageTransformer2DModel",
        {"in_channels": 4, "dim": 2 * WIDTH, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
        | {"cap_feat_dim": 8, "axes_dims": [4, 6, 6], "axes_lens": [128, 8, 8]},
        _z_image,
    ),
}
MAIN = ("flux", "flux2", "qwen", "wan", "hunyuan_video", "z_image", "ltx2")


def build(family, device=DEVICE):
    """The same model at each call, and its inputs. No two gains are alike, and no gate is shut."""
    import diffusers

    name, config, make_inputs = FAMILIES[family]
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**config)
    for weight in model.parameters():
        weight.data.normal_(std=0.5 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    for name, weight in model.named_parameters():
        if "norm" in name and name.endswith("weight") and weight.ndim == 1:
            weight.data += 1
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), make_inputs())
    return model.to(device), inputs


def output(model, inputs):
    found = model(**inputs, return_dict=False)[0]
    return torch.cat([each.flatten() for each in found]) if isinstance(found, list) else found


def results(model, inputs):
    """The output, and the gradient of each weight that has one, by name. A compiled block gives zeros for none."""
    model.zero_grad()
    out = output(model, inputs)
    out.backward(torch.arange(out.numel(), device=out.device).view_as(out).sin().to(out.dtype))
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"output": out.detach(), **{name: grad for name, grad in grads.items() if grad.any()}}


@functools.cache
@torch.enable_grad()
def stock_results(family):
    return results(*build(family))


def assert_same(actual, wanted):
    """To float32's rounding. A gradient that cancels to nothing is judged by the size of the others."""
    assert actual.keys() == wanted.keys()
    floor = 1e-2 * torch.stack([each.norm() for each in wanted.values()]).median()
    for name, want in wanted.items():
        assert (actual[name].shape, actual[name].dtype) == (want.shape, want.dtype), name
        assert (actual[name] - want).norm() <= 2e-5 * max(want.norm(), floor), name
