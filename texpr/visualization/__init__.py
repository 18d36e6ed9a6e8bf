"""Notebook rendering of tensors, code and schedules. It depends only on the IR and is imported on first use."""
