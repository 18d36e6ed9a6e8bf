"""Instruction selection: lower tile statements to instruction calls on flat buffers."""
