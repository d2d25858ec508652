"""`python -m jax_rope check` compares every operation with the reference, on this machine."""

import argparse
import sys
from collections.abc import Sequence

from jax_rope._commands import checking
from jax_rope._runtime import backends
from shared_specs._testing import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_rope")
    check.add_command(parser.add_subparsers(required=True, dest="command"), backends.BACKENDS)
    return check.run(checking.framework, parser.parse_args(arguments))


if __name__ == "__main__":
    sys.exit(main())
