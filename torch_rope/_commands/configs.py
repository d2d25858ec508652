"""Finds a model's config from its name, folder or file. It fetches nothing else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shared_specs._hf import files

_PLACES = ("transformer/config.json", "config.json")  # in a diffusers pipeline, and in any other model
# These name code or kernels to fetch, or a format of the weights that are not loaded.
_UNUSED = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


def read(model: str) -> dict[str, Any]:
    values = _without_unused(files.load(_find(model)))
    if not isinstance(values.get("model_type", values.get("_class_name")), str):
        raise ValueError(f"the config of {model} has neither transformers' model_type nor diffusers' _class_name")
    return values


def _find(model: str) -> Path:
    path = Path(model).expanduser()
    for place in (path, *(path / each for each in _PLACES)):
        if place.is_file():
            return place
    if path.exists() or path.suffix == ".json" or model.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no config at {model}")
    from huggingface_hub import hf_hub_download

    for each in _PLACES:
        try:
            return Path(hf_hub_download(model, each))
        except Exception as error:  # The Hub's errors, and its HTTP client's, have no common class.
            reason = str(error).strip().partition("\n")[0]
    raise FileNotFoundError(f"{model} is not a file or folder, and the Hub gave no config for it: {reason}")


def _without_unused(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if not any(word in name for word in _UNUSED)}
    return {name: _without_unused(value) if isinstance(value, dict) else value for name, value in kept.items()}
