"""Semantics-preserving passes over the loop IR."""
