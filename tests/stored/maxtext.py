"""Patched MaxText modules, which only cloudpickle can store: `python -m tests.stored.maxtext FOLDER` adds them."""

import sys
from pathlib import Path

import cloudpickle

from jax_rope.integrations.maxtext import patch
from tests.integrations.maxtext.test_patch import attention


def layer():
    return attention(use_qk_norm=True, override_model_config=True, dtype="float32")


if __name__ == "__main__":
    patch(stored := layer())
    stored.rotary_embedding.mesh = None  # Devices cannot be stored.
    data = cloudpickle.dumps((stored.query_norm, stored.rotary_embedding))
    checkout = bytes(Path.cwd())  # The code objects hold it.
    (Path(sys.argv[1]) / "maxtext.pickle").write_bytes(data.replace(checkout, b"." * len(checkout)))
