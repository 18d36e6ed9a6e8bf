"""Benchmarks of texpr against other systems. Run `python -m benchmarks --help` from the repository root."""

import os

os.environ.setdefault("TEXPR_CACHE_BYTES", "0")  # disable the disk cache, so that build times measure compilation
