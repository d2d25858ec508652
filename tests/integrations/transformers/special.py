"""What the general rules of `tiny` cannot guess."""

import re

import torch

from tests.integrations.transformers.tiny import TOKENS

_MAMBA = {"mamba_n_heads": 2, "mamba_d_head": "auto", "mamba_d_state": 8, "mamba_chunk_size": 8}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_WIDE_HEADS = {"hidden_size": 256, "head_dim": 128}

# By config class: arguments that make the default config a working model that rotates.
DEFAULTS = {
    "BambaConfig": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "ChameleonConfig": {"vocabulary_map": {"<image>": 1}},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "DbrxConfig": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "DeepseekOcr2TextConfig": {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2},
    "DeepseekV2Config": _EXPERTS,
    "DiffusionGemmaTextConfig": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "DiffusionGemmaConfig": {"text_config": {}, "vision_config": {"model_type": "gemma4_vision"}},
    "DoryConfig": {"num_hidden_layers": 6, "n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "Dots1Config": _EXPERTS,
    "EsmConfig": {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "Glm4MoeConfig": {"head_dim": 128},
    "Glm4vMoeTextConfig": {"rope_parameters": _MROPE, "head_dim": 128},
    "Glm4vTextConfig": {"rope_parameters": _MROPE},
    "GlmImageTextConfig": {"rope_parameters": _MROPE},
    "GraniteMoeHybridConfig": {
        "num_hidden_layers": 2,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
    },
    "HunYuanDenseV1Config": {"head_dim": 128},
    "HunYuanMoEV1Config": {"head_dim": 128},
    "HunYuanVLTextConfig": {
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16] * 4},
    },
    "Lfm2MoeConfig": {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2},
    "MinistralConfig": {"head_dim": 128},
    "Qwen3OmniMoeTextConfig": {"head_dim": 128},
    "Qwen4ExpTextConfig": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "SeamlessM4TConfig": {"position_embeddings_type": "rotary"},
    "Step3p7TextConfig": {"sliding_window": 4},
    "Wav2Vec2BertConfig": {"position_embeddings_type": "rotary"},
    "Wav2Vec2ConformerConfig": {"position_embeddings_type": "rotary"},
    "Zamba2Config": {"use_mem_rope": True},
}

# By config class: arguments that replace the shrunk ones.
SIZES = {
    "BailingHybridConfig": {"num_expert_group": 1},
    "BambaConfig": _MAMBA,
    "CodeGenConfig": {"n_head": 4},
    "DoryConfig": {
        "num_hidden_layers": 6,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "layer_types": ["full_attention", "mlp"] * 3,
    },
    "EfficientLoFTRConfig": {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8},
    "FalconH1Config": _MAMBA | {"mamba_d_ssm": 64},
    "GraniteMoeHybridConfig": _MAMBA,
    "Kolibri1_1Config": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention"] * 2,
        "index_layers": [],
        "kv_source_layers": [0, 1],
    },
    "Llama4VisionConfig": {
        "intermediate_size": 384,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
        "image_size": 56,
    },
    "EomtDinov3Config": {"num_blocks": 1, "image_size": 64},
    "MiniMaxM3VLTextConfig": {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_n_heads": 1},
    "MistralLarge4TextConfig": {"kv_source_layers": [0, 1], "no_rope_layers": [1, 1], "indexer_types": ["full"] * 2},
    "MoonshineStreamingConfig": {"num_key_value_heads": 2},
    "RecurrentGemmaConfig": {"num_hidden_layers": 3, "lru_width": 512},
    "Sam2VideoConfig": {"memory_attention_rope_feat_sizes": [3, 3]},
    "Sam3TrackerVideoConfig": {"image_size": 42},
    "Sapiens2Config": {"num_key_value_heads_per_layer": [2, 1]},
    "Zamba2Config": {"mamba_headdim": 40, "attention_hidden_size": 320, "hybrid_layer_ids": [1]},
}

# Layers that no model builds, or only with FlashAttention installed. Both call functions that others do.
UNREACHABLE = re.compile("FlashAttention2|Exaone4_5_Attention")
# Layers that are tested by themselves, because the model around them needs a video session or a tokenizer.
CONFIGS = {"DeepseekOcr2VisionEncoder": "DeepseekOcr2VisionEncoderConfig"}
LAYERS = (
    "MimiTransformerModel",
    "NeuCodecDecoder",
    "Sam2VideoMemoryAttention",
    "Sam3TrackerVideoMemoryAttention",
    "Xcodec2Decoder",
)


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _ids(*shape):
    return torch.randint(3, 16, shape, generator=torch.Generator().manual_seed(0))


def _memory(config):
    tokens = config.memory_attention_rope_feat_sizes[0] ** 2
    return {
        "current_vision_features": _noise(tokens, 1, config.memory_attention_hidden_size),
        "memory": _noise(tokens, 1, 64),
        "memory_posision_embeddings": _noise(tokens, 1, 64),
    }


_GRID = torch.tensor([[1, 4, 6]])

# By model class.
INPUTS = {
    "DeepseekOcr2VisionEncoder": lambda c: {"inputs_embeds": _noise(2, TOKENS, c.hidden_size), "num_patches": 3},
    "DiaModel": lambda c: {"input_ids": _ids(2, TOKENS), "decoder_input_ids": _ids(2, TOKENS, 9), "use_cache": False},
    "DiffusionGemmaModel": lambda c: {"input_ids": _ids(2, TOKENS), "decoder_input_ids": _ids(2, TOKENS)},
    "EfficientLoFTRModel": lambda c: {"pixel_values": _noise(1, 2, 1, 64, 64)},
    "Gemma4VisionModel": lambda c: {
        "pixel_values": _noise(1, 9, 3 * c.patch_size**2),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(3), torch.arange(3))[None],
    },
    "IdeficsModel": lambda c: {
        "input_ids": _ids(2, TOKENS),
        "image_encoder_embeddings": _noise(2, 1, 4, c.vision_config.embed_dim),
        "image_attention_mask": torch.ones(2, TOKENS, 1),
    },
    "Inkling2VisionModel": lambda c: {
        "pixel_values": _noise(24, *[c.patch_size * c.spatial_merge_size] * 2, 3),
        "image_grid_thw": _GRID,
    },
    "LiquidCodecEncoderModel": lambda c: {"input_features": _noise(2, 1923, 16)},
    "MoonshineStreamingDecoder": lambda c: {
        "input_ids": _ids(2, TOKENS),
        "encoder_hidden_states": _noise(2, 4, c.encoder_config.hidden_size),
    },
    "MuseGlimmerVisionModel": lambda c: {
        "pixel_values": _noise(24, c.patch_temporal * 3 * c.patch_size**2),
        "grid_thw": _GRID,
    },
    "NeuCodecDecoder": lambda c: {
        "hidden_states": _noise(2, TOKENS, c.hidden_size + c.semantic_model_config.hidden_size)
    },
    "PaddleOCRVisionModel": lambda c: {"pixel_values": _noise(1, 24, 3, c.patch_size, c.patch_size), "grid_thw": _GRID},
    "MimiTransformerModel": lambda c: {"hidden_states": _noise(2, TOKENS, c.hidden_size), "use_cache": False},
    "Qwen2_5OmniToken2WavDiTModel": lambda c: {
        "hidden_states": _noise(1, TOKENS * c.repeats, c.mel_dim),
        "condition_vector": _noise(1, 20, c.mel_dim),
        "speaker_embedding": _noise(1, TOKENS * c.repeats, c.enc_emb_dim),
        "quantized_code": _ids(1, TOKENS),
        "time_step": torch.tensor(0.5),
    },
    "Sam2VideoMemoryAttention": _memory,
    "Sam3TrackerVideoMemoryAttention": _memory,
    "TimesFm2_5Model": lambda c: {"past_values": _noise(2, 4 * c.patch_length)},
    "VJEPA2Model": lambda c: {"pixel_values_videos": _noise(1, 2, 3, 32, 32)},
    "VideoLlama3VisionModel": lambda c: {
        "pixel_values": _noise(24, 3 * c.patch_size**2),
        "grid_thw": _GRID,
        "merge_sizes": torch.tensor([2]),
    },
    "VoxtralRealtimeTextModel": lambda c: {"input_ids": _ids(2, TOKENS), "t_cond": _noise(1, c.hidden_size)},
}
INPUTS["MuseSparkVisionModel"], INPUTS["Xcodec2Decoder"] = INPUTS["MuseGlimmerVisionModel"], INPUTS["NeuCodecDecoder"]
