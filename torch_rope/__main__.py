"""`python -m torch_rope check` tests this machine, and `time` says what the patch saves on a model."""

import argparse
import sys
from collections.abc import Sequence

from shared_specs._testing import check
from torch_rope._commands import checking, timing
from torch_rope._runtime import backends


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_rope")
    commands = parser.add_subparsers(required=True, dest="command")
    check.add_command(commands, backends.BACKENDS)
    timing.add_command(commands)
    options = parser.parse_args(arguments)
    return check.run(checking.framework, options) if options.command == "check" else timing.run(options)


if __name__ == "__main__":
    sys.exit(main())
