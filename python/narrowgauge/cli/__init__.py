"""The `narrowgauge` command."""

import argparse
import sys
from collections.abc import Sequence

import narrowgauge as ng
from narrowgauge.cli import bench, check, generate, info, quantize, selftest

_COMMANDS = {"generate": generate, "check": check, "quantize": quantize, "bench": bench, "selftest": selftest}
_USAGE_ERROR = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the process's exit status."""
    parser = argparse.ArgumentParser(prog="narrowgauge", description=ng.__doc__)
    parser.add_argument("--version", action="version", version=f"narrowgauge {ng.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    commands.add_parser("info", help=info.__doc__, description=info.__doc__)
    args = parser.parse_args(argv)
    try:
        return info.run() if args.command == "info" else int(_COMMANDS[args.command].run(args))
    except (ValueError, OSError) as error:
        print(f"narrowgauge {args.command}: error: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
