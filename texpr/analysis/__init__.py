"""Analyses of expressions and stages: memory accesses, intervals, and bounds proofs with isl."""
