"""Analyses of scheduled stages: dependences, footprints and inlining."""
