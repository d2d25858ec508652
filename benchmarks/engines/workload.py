"""The models that the engines build, and what they are asked to do."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

CACHE_TOKENS = 16384
MOST_SEQUENCES = 64
LONGEST_PROMPT = 8192
CONTEXT = LONGEST_PROMPT + 512
GRAPH_SIZES = [1, 4, 16, 64]
# The lengths of prompts: graphs with and without padding, a prompt in two chunks, and then hits in the prefix cache.
CHECKED_BATCHES = [5], [13, 7, 3], [LONGEST_PROMPT + 100, 300, 33, 17, 9], [LONGEST_PROMPT + 100, 301]
CHECKED_STEPS = 24
FORCED_TOKEN = 7  # It keeps engines on the same text, whatever each would have chosen.
_KV_HEADS = 8
_WIDTH = 128


@dataclass(frozen=True)
class Model:
    """A Qwen3. With `twins`, a second engine of each kind shows how far two processes differ by chance."""

    hidden: int
    inner: int
    heads: int
    layers: int
    vocabulary: int = 151936
    tied: bool = False
    twins: bool = False

    @property
    def contenders(self) -> list[str]:
        return ["stock", "plugin", "stock 2", "plugin 2"] if self.twins else ["stock", "plugin"]

    @property
    def cache_bytes(self) -> int:
        return CACHE_TOKENS * self.layers * _KV_HEADS * _WIDTH * 2 * 2  # k and v, in bfloat16

    def save(self, folder: Path) -> None:
        config = {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": _KV_HEADS,
            "head_dim": _WIDTH,
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 40960,
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-6,
            "hidden_act": "silu",
            "bos_token_id": 0,
            "eos_token_id": 1,
        }
        (folder / "config.json").write_text(json.dumps(config))

    def prompts(self, lengths: list[int], seed: int = 0) -> list[list[int]]:
        """With the same seed and place, a longer prompt continues a shorter one."""
        tokens = range(self.vocabulary)
        return [random.Random(f"{seed} {place}").choices(tokens, k=length) for place, length in enumerate(lengths)]


@dataclass(frozen=True)
class Case:
    """Decoding, or with no `steps` the prompt itself."""

    sequences: int
    length: int
    steps: int = 0


MODELS = {
    "Qwen3-1.7B": Model(hidden=2048, inner=6144, heads=16, layers=28, tied=True, twins=True),
    "Qwen3-8B": Model(hidden=4096, inner=12288, heads=32, layers=36),
    "tiny": Model(hidden=1024, inner=2048, heads=32, layers=4, vocabulary=4096),
}
CASES = {
    "decoding 1": Case(1, 128, steps=64),
    "decoding 16": Case(16, 128, steps=64),
    "decoding 64": Case(MOST_SEQUENCES, 128, steps=64),
    "prompt of 8,192": Case(1, LONGEST_PROMPT),
}
