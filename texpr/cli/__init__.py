"""The `texpr` command."""

import argparse
import sys
from collections.abc import Sequence

from texpr.cli import emulate, run
from texpr.errors import EmulationError, Error


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, and return the exit status.

    The status is 0 on success, 1 for a fault in the emulated program, and 2 for any other error.
    """
    parser = argparse.ArgumentParser(prog="texpr", description="Tools of the texpr tensor-expression language.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    emulate.add_command(subparsers)
    run.add_command(subparsers)
    options = parser.parse_args(arguments)
    try:
        options.run_command(options)
    except EmulationError as error:
        print(f"{options.program}: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    except (Error, OSError) as error:
        print(f"texpr: {error}", file=sys.stderr)
        return 2
    return 0
