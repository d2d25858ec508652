import re
import sys

import numpy as np
import pytest
import torch
import transformers

from examples import decode_jax, decode_torch, paged, toy_model
from tests.machine import run, torchrun


@pytest.mark.exhaustive
def test_the_two_trainers_give_one_loss_curve():
    outputs = [
        run(sys.executable, "-m", "examples.train_jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8"),
        torchrun(4, "-m", "examples.train_torch"),
    ]
    in_jax, in_torch = (np.array(re.findall(r"loss (\S+)", output), float) for output in outputs)
    assert len(in_jax) == toy_model.STEPS
    assert in_jax[-1] < in_jax[0] / 2
    np.testing.assert_allclose(in_torch, in_jax, rtol=1e-4)


def _greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)[0].tolist()


@pytest.mark.parametrize("example", [decode_torch, decode_jax], ids=["torch", "jax"])
def test_a_decoder_generates_the_tokens_of_transformers(example):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model, prompts = transformers.LlamaForCausalLM(config), [[5, 9, 3], list(range(10, 21))]
    found = paged.generate(example.decoder(paged.Llama(model)), prompts, 8)
    assert [a + b for a, b in zip(prompts, found, strict=True)] == [_greedy(model, prompt, 8) for prompt in prompts]


@pytest.mark.download
@pytest.mark.parametrize("example", ["decode_torch", "decode_jax"])
def test_a_decoder_generates_smollm2s_tokens(example):
    name, prompts = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["The capital of France is", "Rotary embeddings turn each pair"],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    wanted = [repr(tokenizer.decode(_greedy(model, prompt, 20))) for prompt in tokenizer(prompts)["input_ids"]]
    assert run(sys.executable, "-m", f"examples.{example}", "--tokens=20", *prompts).splitlines() == wanted
