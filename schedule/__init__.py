"""Schedules: the scheduling primitives, their legality checks, and lowering to the loop IR."""
