"""Runs the `texpr` command as `python -m texpr`."""

import sys

from texpr.cli import main

if __name__ == "__main__":
    sys.exit(main())
