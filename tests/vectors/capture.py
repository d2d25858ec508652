"""Writes smollm2.npz: `python -m tests.vectors.capture`. Downloads the model.

The file holds a slice of the activations of HuggingFaceTB/SmolLM2-135M-Instruct (Hugging Face, Apache 2.0):
three query heads and one key head of one layer, before and after transformers' own rotation, in float32.
"""

from pathlib import Path
from unittest import mock

import numpy as np

PATH = Path(__file__).with_name("smollm2.npz")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "A lighthouse turns its lamp at a steady rate, so a sailor can tell the time from the angle of the beam."
LAYER = 11


def capture():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.models.llama import modeling_llama

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt")
    rotate, layers = modeling_llama.apply_rotary_pos_emb, []

    def record(q, k, *rest, **options):
        rotated = rotate(q, k, *rest, **options)
        layers.append({"q": q[:, :3], "k": k[:, :1], "q_out": rotated[0][:, :3], "k_out": rotated[1][:, :1]})
        return rotated

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", record), torch.no_grad():
        model(**tokens)
    arrays = {name: tensor.numpy() for name, tensor in layers[LAYER].items()}
    return {**arrays, "theta": model.config.rope_parameters["rope_theta"]}


if __name__ == "__main__":
    np.savez_compressed(PATH, **capture())
