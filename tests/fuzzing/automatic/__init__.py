"""The fuzzer of whole programs under the automatic schedule, at realistic sizes. The reference is NumPy in float64.

To check 10,000 cases, run `python -m tests.fuzzing.automatic 10000`.
"""
