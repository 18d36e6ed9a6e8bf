"""The data of a schedule: the loops and storage of each stage, and the graph of stages."""
