"""Convert ONNX element types and tensors to NumPy dtypes and arrays."""

from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError

from texpr.driver.signature import Array
from texpr.errors import AllocationError
from texpr.ir.dtypes import DTYPES_BY_NAME
from texpr.lang import Tensor
from texpr.onnx.errors import ModelError

DTYPES: dict[int, np.dtype] = {helper.np_dtype_to_tensor_dtype(t.numpy): t.numpy for t in DTYPES_BY_NAME.values()}
"""The element types that texpr supports, by ONNX type code."""


def get_static_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of `tensor`. A model is translated for fixed input shapes, so no extent is symbolic."""
    return tuple(map(int, tensor.shape))


def get_type_name(type_code: int) -> str:
    if type_code in DTYPES:
        return DTYPES[type_code].name
    return (
        str(TensorProto.DataType.Name(type_code)).lower()
        if type_code in TensorProto.DataType.values()
        else f"#{type_code}"
    )


def get_element_type(tensor: TensorProto | SparseTensorProto) -> int:
    return int(tensor.data_type if isinstance(tensor, TensorProto) else tensor.values.data_type)


def load_tensor(tensor: TensorProto | SparseTensorProto, model_directory: Path | None = None) -> Array:
    """Return `tensor` as an array. External data files are resolved relative to `model_directory`."""
    name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"dims must be non-negative, got the extent {min(tensor.dims)}")
        return (
            _load_dense_tensor(tensor, model_directory)
            if isinstance(tensor, TensorProto)
            else _load_sparse_tensor(tensor, model_directory)
        )
    except MemoryError:
        raise AllocationError(f"cannot allocate the tensor {name!r}, of shape {tuple(tensor.dims)}") from None
    except (ValueError, TypeError, IndexError, KeyError, OSError, RuntimeError, ValidationError) as error:
        raise ModelError(f"cannot read the tensor {name!r}, of shape {tuple(tensor.dims)}: {error}") from None


def _load_dense_tensor(tensor: TensorProto, model_directory: Path | None) -> Array:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    if model_directory is None:
        raise ValueError(f"the external data file {location!r} needs a model directory; pass the model's path")
    path = (model_directory / location).resolve()
    if Path(location).is_absolute() or not path.is_relative_to(model_directory.resolve()):
        raise ValueError(f"the external data file {location!r} is outside the model directory; copy the file there")
    if not path.is_file():
        raise ValueError(f"the external data file {location!r} is missing from {model_directory}")
    return numpy_helper.to_array(tensor, str(model_directory))


def _load_sparse_tensor(tensor: SparseTensorProto, model_directory: Path | None) -> Array:
    values, indices = (
        _load_dense_tensor(tensor.values, model_directory),
        _load_dense_tensor(tensor.indices, model_directory),
    )
    dense_array = np.zeros(tuple(tensor.dims), values.dtype)
    (dense_array if indices.ndim == 2 else dense_array.reshape(-1))[tuple(np.atleast_2d(indices.T))] = values
    return dense_array
