"""The back end for a many-core processing-in-memory (PIM) machine with crossbar matrix units."""
