"""What `check` found, as a table or as JSON."""

import dataclasses
import json
import math
import re
from dataclasses import dataclass, field

from shared_specs import __version__
from shared_specs._testing.trial import Framework

# What the kernels have run on.
CARDS = {"H100", "H200"}
VERSIONS = {"torch": ("2.11",), "triton": ("3.6", "3.9"), "jax": ("0.11.2",)}

_LINE = "{:26}{:9}{:>8}{:>9}{:>9}{:>9}{:>11}{:>9}{:>9}{:>11}  {}"
_HEADER = (
    _LINE.format("", "", "results", "", "", "", "gradients", "", "", "time over", "").rstrip(),
    _LINE.format(
        "operation", "backend", "eager", "compiled", "large", "bound", "eager", "compiled", "bound", "a copy", "verdict"
    ),
)
_LEGEND = (
    "Results: the worst error beyond one rounding, as a share of its head's largest value.",
    "Gradients: the error's norm, as a share of the gradient's.",
)


@dataclass
class Row:
    operation: str
    backend: str
    reason: str
    # By mode: the errors that were measured, and under "bound" the most that they may be.
    results: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)
    time_over_copy: float | None = None
    verdict: str = "ok"  # or "WRONG" if an error is beyond its bound, or "FAILED" if it raised
    problems: list[str] = field(default_factory=list)

    def record(self, mode: str, results: float, gradients: float | None = None) -> None:
        for name, errors, error in (("results", self.results, results), ("gradients", self.gradients, gradients)):
            if error is None:
                continue
            if math.isfinite(error):  # JSON has no other numbers.
                errors[mode] = error
            if not error <= errors["bound"]:
                self.verdict = "WRONG"
                self.problems.append(f"{mode}: the {name} are off by {error:.1e}")

    def line(self) -> str:
        errors = [self.results.get(mode) for mode in ("eager", "compiled", "large", "bound")]
        errors += [self.gradients.get(mode) for mode in ("eager", "compiled", "bound")]
        cells = ["-" if error is None else f"{error:.1e}" for error in errors]
        time = "-" if self.time_over_copy is None else f"{self.time_over_copy:.2f}"
        return _LINE.format(self.operation, self.backend, *cells, time, self.verdict)


def one_line(error: BaseException) -> str:
    """A compiler's message may run to pages, which start with the place and end with the cause."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"


def untested(gpu: str | None, versions: dict[str, str]) -> list[str]:
    """Of this card and these versions, those that the kernels have not run on."""
    cards = [] if gpu is None or CARDS & set(re.findall(r"\w+", gpu)) else [gpu]
    return cards + [
        f"{name} {version}"
        for name, version in versions.items()
        if not any(re.match(rf"{re.escape(known)}\b", version) for known in VERSIONS[name])
    ]


def as_json(framework: Framework, rows: list[Row]) -> str:
    found = {
        "ok": all(row.verdict == "ok" for row in rows),
        "gpu": framework.gpu,
        "versions": {"rope-kernels": __version__} | framework.versions,
        "untested": untested(framework.gpu, framework.versions),
        "compiler": framework.compiler,
        "operations": list(map(dataclasses.asdict, rows)),
    }
    return json.dumps(found, indent=1)


def as_table(framework: Framework, rows: list[Row], reason: str, notes: list[str]) -> str:
    """`reason` is that of most rows."""
    versions = ", ".join(f"{name} {version}" for name, version in framework.versions.items())
    lines = [f"rope-kernels {__version__} with {versions}, on {framework.gpu or 'no GPU'}"]
    if new := untested(framework.gpu, framework.versions):
        lines.append(f"The project has not run its kernels with: {', '.join(new)}.")
    else:
        lines.append(f"The project has run its kernels with these versions{', on this card' if framework.gpu else ''}.")
    lines += ["", *_HEADER, *(row.line() for row in rows), "", *_LEGEND, f"Compiled: by {framework.compiler}.", *notes]
    lines += [f"Backend: {reason}.", *(f"  {row.operation}: {row.reason}." for row in rows if row.reason != reason), ""]
    lines += [f"{row.operation}, {problem}" for row in rows for problem in row.problems]
    bad = sum(row.verdict != "ok" for row in rows)
    lines.append(f"Wrong or failed: {bad} of {len(rows)}." if bad else f"Right: {len(rows)} of {len(rows)}.")
    return "\n".join(lines)
