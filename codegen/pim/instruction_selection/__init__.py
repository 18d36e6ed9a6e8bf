"""Instruction selection: lowers the statements of a loop nest to vector, matrix and transfer instructions."""
