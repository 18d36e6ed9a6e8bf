"""The scheduling primitives, as functions from one stage schedule or stage graph to another."""
