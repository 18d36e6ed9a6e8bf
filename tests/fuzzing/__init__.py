"""The schedule fuzzer. For a long run: `python -m tests.fuzzing 20000`."""
