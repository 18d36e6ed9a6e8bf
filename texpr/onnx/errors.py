"""Exceptions for invalid and unsupported ONNX models."""

from texpr.errors import Error


class ModelError(Error):
    """An ONNX model is unreadable, violates the specification, or is incompatible with the input shapes of a call."""


class UnsupportedError(ModelError):
    """An ONNX model uses an operator, type or mode that texpr does not support. The message lists every such node."""
