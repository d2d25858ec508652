"""`python -m shared_specs CONFIG` shows how a Hugging Face config is understood."""

import argparse
import math
import reprlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from shared_specs._hf import files, layers, reader
from shared_specs._hf.section import Section
from shared_specs._rotation import PAIRINGS
from shared_specs._spec import RopeSpec

_FORMATS = (".png", ".svg", ".pdf")


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m shared_specs", description="Shows how a config is understood.")
    parser.add_argument("config", help="a config.json, or its folder")
    parser.add_argument("--layer-type", help="only this type of layer, or 'vision' for the vision tower")
    parser.add_argument("--pairing", choices=PAIRINGS, help="for an unknown model type")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw the wavelengths before and after scaling")
    return parser


def _curves(spec: RopeSpec) -> dict[str, RopeSpec]:
    """The unscaled spec, and each that it can become."""
    if spec.scaling is None:
        return {"unscaled": spec}
    curves = {"unscaled": replace(spec, scaling=None)}
    if not spec._needs_length:
        return curves | {"scaled": spec}
    limit = (
        getattr(spec.scaling, "original_max_position_embeddings", None) or vars(spec.scaling)["max_position_embeddings"]
    )
    return curves | {f"at {length} tokens": spec.at_length(length) for length in (limit, 4 * limit)}


def _wavelengths(spec: RopeSpec) -> np.ndarray:
    """In tokens, and infinite for a pair that does not turn."""
    with np.errstate(divide="ignore"):
        return math.tau / spec.inv_freq


def _describe(title: str, spec: RopeSpec, read: dict[str, object]) -> str:
    lines = [title, "  Read from the config:", *(f"    {key} = {reprlib.repr(value)}" for key, value in read.items())]
    rows: dict[str, object] = {name: getattr(spec, name) for name in ("rotary_dim", "theta", "pairing", "placement")}
    rows["scaling"] = "none" if spec.scaling is None else type(spec.scaling).__name__
    rows["attention_factor"] = f"{spec.attention_factor:.6g}"
    rows["axes"] = "none" if spec.axes is None else "".join(map(str, spec.axes))
    for name, curve in _curves(spec).items():
        rows[f"wavelengths, {name}"] = f"{_wavelengths(curve).min():.4g} to {_wavelengths(curve).max():.4g} tokens"
    lines += ["  Understood as:", *(f"    {name}: {value}" for name, value in rows.items())]
    if spec._needs_length:
        lines.append("  Its frequencies depend on the length: call spec.at_length(largest position + 1).")
    return "\n".join(lines)


def _plot(specs: dict[str, RopeSpec], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(specs), 4), layout="constrained")
    for panel, (title, spec) in zip(figure.subplots(1, len(specs), squeeze=False)[0], specs.items(), strict=True):
        for name, curve in _curves(spec).items():
            panel.semilogy(_wavelengths(curve), "--" if name == "unscaled" else ".-", label=name)
        panel.set(title=title, xlabel="pair", ylabel="wavelength (tokens)")
        panel.legend()
    figure.savefig(path)


def _main() -> None:
    parser = _arguments()
    options = parser.parse_args()
    if options.plot is not None and options.plot.suffix.lower() not in _FORMATS:
        parser.error(f"--plot needs a file name that ends in one of {', '.join(_FORMATS)}")
    try:
        values, specs, texts = files.load(options.config), {}, []
        types = [options.layer_type]
        if options.layer_type is None:
            types = layers.rotating_types(*reader.model_of(Section(values), None, options.pairing)) or types
        for layer_type in types:
            root, title = Section(values), layer_type or "all rotary layers"
            specs[title] = reader.read(root, layer_type, options.pairing, RopeSpec)
            texts.append(_describe(title, specs[title], root.log))
        print("\n\n".join(texts))
        if options.plot is not None:
            _plot(specs, options.plot)
    except ModuleNotFoundError:
        parser.exit(2, "error: --plot needs matplotlib: pip install matplotlib\n")
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    _main()
