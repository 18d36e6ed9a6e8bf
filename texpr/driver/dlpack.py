"""Imports DLPack tensors as NumPy arrays, including bfloat16, which `np.from_dlpack` rejects."""

import ctypes
from types import CapsuleType
from typing import Protocol, TypeGuard

import numpy as np

from texpr.codegen.host.python_entry import get_capsule_pointer
from texpr.driver.pytorch import check_torch_tensor, is_torch_tensor
from texpr.ir.dtypes import BFLOAT16

_UINT_TYPE_CODE, _BFLOAT_TYPE_CODE = 1, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""The byte offset of the `DLTensor` in each kind of capsule. Its first field is `data`."""
_TYPE_CODE_OFFSET = 20
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class DLPackTensor(Protocol):
    def __dlpack__(self, **options: object) -> CapsuleType: ...


def is_dlpack_tensor(value: object) -> TypeGuard[DLPackTensor]:
    return hasattr(value, "__dlpack__")


class _BFloat16Exporter:
    """Exports a tensor with bfloat16 reinterpreted as uint16."""

    def __init__(self, tensor: DLPackTensor) -> None:
        self.tensor, self.is_bfloat16, self.has_data = tensor, False, False

    def __dlpack__(self, **options: object) -> CapsuleType:
        capsule = self.tensor.__dlpack__(**options)
        name = _get_capsule_name(capsule)
        address = get_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name]
        self.has_data = bool(ctypes.c_void_p.from_address(address))
        type_code = ctypes.c_uint8.from_address(address + _TYPE_CODE_OFFSET)
        if type_code.value == _BFLOAT_TYPE_CODE:
            type_code.value, self.is_bfloat16 = _UINT_TYPE_CODE, True
        return capsule


def from_dlpack(tensor: DLPackTensor) -> np.ndarray:
    if is_torch_tensor(tensor):
        check_torch_tensor(tensor)
    exporter = _BFloat16Exporter(tensor)
    array = np.from_dlpack(exporter)
    if array.size and not exporter.has_data:  # NumPy substitutes uninitialized memory for a null pointer.
        raise BufferError("its DLPack data pointer is null")
    return array.view(BFLOAT16.numpy) if exporter.is_bfloat16 else array
