"""Random specs and shapes, from a NumPy generator."""

import dataclasses

from shared_specs import DynamicNTK, Linear, Llama3, LongRope, Proportional, RopeSpec, Yarn
from shared_specs._layouts import LAYOUTS
from shared_specs._rotation import PAIRINGS, PLACEMENTS
from shared_specs._testing.cases import Case


def pick(random, choices):
    return choices[random.integers(len(choices))]


def size(random, most):
    """From 1 to `most`, with each order of magnitude as likely as another."""
    return int((most + 1) ** random.random())


def rule(random, pairs):
    """A rule's name in a config, its parameters, and the rule. It is for a `max_position_embeddings` of 8192."""
    factor, original = (
        {"factor": random.uniform(1, 40)},
        {"original_max_position_embeddings": 2 ** size(random, 12) * 8},
    )
    lists = {f"{name}_factor": random.uniform(1, 9, pairs).tolist() for name in ("short", "long")}
    yarn = pick(random, [{}, {"beta_fast": 16.0, "truncate": False}, {"mscale": 1.0, "mscale_all_dim": 0.7}])
    name, build, parameters = pick(
        random,
        [
            ("default", lambda: None, {}),
            ("linear", Linear, factor),
            ("dynamic", lambda factor: DynamicNTK(factor, 8192), factor),
            ("yarn", Yarn, factor | original | yarn),
            ("longrope", LongRope, factor | original | lists),
            ("llama3", Llama3, factor | original | {"low_freq_factor": 1.0, "high_freq_factor": random.uniform(2, 8)}),
            ("proportional", Proportional, factor | {"partial_rotary_factor": pick(random, [0.25, 0.5, 1.0])}),
        ],
    )
    return name, parameters, build(**parameters)


def spec(random, pairs=None):
    pairs = pairs or pick(random, [1 + size(random, 150), 8 * size(random, 16)])
    return RopeSpec(
        2 * pairs,
        10 ** random.uniform(2, 7),
        scaling=rule(random, pairs)[2],
        pairing=pick(random, PAIRINGS),
        placement=pick(random, PLACEMENTS),
        axes=pick(random, [None, None, random.integers(0, 3, pairs)]),
        amplitude=pick(random, [1.0, random.uniform(0.5, 2)]),
    ).at_length(size(random, 10**6))


def case(random, most_heads, most_tokens):
    drawn = spec(random)
    step = 1 if drawn.pairing == "half" else 2  # The Pallas kernel needs an even width for adjacent pairs.
    widths = (drawn.rotary_dim + pick(random, [0, step, 16]) * size(random, 8) for _ in range(size(random, 3)))
    return Case(
        "drawn",
        drawn,
        tuple((size(random, most_heads), width) for width in widths),
        pick(random, LAYOUTS),
        batch=size(random, 3),
        length=size(random, most_tokens),
        per_batch=pick(random, [True, False]),
        position_dtype=pick(random, ["int32", "int32", "int64", "float32", "float64"]),
    )


def whole_heads_outside(random, most_heads, most_tokens):
    """Both kernels have blocks of their own for these, which `case` seldom draws."""
    drawn, whole = case(random, most_heads, most_tokens), spec(random, 4 * (2 + size(random, 30)))
    whole = dataclasses.replace(whole, pairing=pick(random, ["half", "adjacent"]))
    members = tuple((heads + 1, whole.rotary_dim) for heads, _ in drawn.members)
    return dataclasses.replace(drawn, spec=whole, members=members, layout="bhsd")
