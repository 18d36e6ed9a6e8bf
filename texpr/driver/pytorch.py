"""Handles the PyTorch tensor state that DLPack omits. PyTorch is used only if the caller has imported it."""

import sys
from typing import Any


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_torch_tensor(tensor: Any) -> None:
    """Raise `BufferError` unless the memory that DLPack would export holds the whole value of `tensor`.

    `tensor` is a `torch.Tensor`. Its type is `Any` because PyTorch is optional, and mypy does not read its annotations.
    """
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError(f"the values of a {type(tensor).__name__} are not in its storage; pass a plain torch.Tensor")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise BufferError("it has a forward-mode tangent, which a kernel does not compute; pass its .detach()")
    if tensor.layout != torch.strided or not tensor.is_cpu or not tensor.numel():
        return  # DLPack rejects non-strided and non-CPU tensors, and an empty tensor needs no storage.
    offset, item_size = tensor.storage_offset(), tensor.element_size()
    last_index = offset + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride()))
    # A view of a null storage has its byte offset as its address.
    if tensor.data_ptr() == offset * item_size or tensor.untyped_storage().nbytes() <= last_index * item_size:
        raise BufferError("it has no storage for its elements, as in a zero, functionalized or freed tensor")


def increment_torch_version(value: object) -> None:
    """Record an in-place write to `value`, if it is a PyTorch tensor, so that autograd rejects stale saved values."""
    if is_torch_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)
