"""Computes the cache key of the arguments of a `jit` call, and replaces their arrays by placeholders."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from texpr.driver.jit.keys import EXACT_TYPES, compute_value_key, pack_float
from texpr.driver.signature import Array, convert_to_array
from texpr.errors import ArgumentError
from texpr.lang.scalar import OperatorMixin

_NDARRAY = np.ndarray
_ARRAY_TYPES = (np.ndarray, np.number, np.bool_)
_SEQUENCE_TYPES = (list, tuple)


class SymbolicArgument(Exception):
    """An argument is a tensor, so the call is part of a larger definition."""


def is_array(value: object) -> bool:
    if isinstance(value, _ARRAY_TYPES):
        return True
    if isinstance(value, np.generic):
        return value.dtype.name == "bfloat16"
    return hasattr(value, "__dlpack__") and not isinstance(value, type)


def compute_arguments_key(values: Iterable[object], arrays: list[Array]) -> tuple[Hashable, ...]:
    """Return two key elements for each of `values`, and append the arrays in them to `arrays`."""
    key_elements: list[object] = []
    for value in values:
        if type(value) is _NDARRAY:
            arrays.append(value)
            key_elements += value.shape, value.dtype
        elif (cls := type(value)) in EXACT_TYPES:
            key_elements += cls, value
        else:
            key_elements += cls, pack_float(value) if cls is float else compute_argument_key(value, arrays)
    return tuple(key_elements)


def compute_argument_key(value: object, arrays: list[Array]) -> Hashable:
    """Return the key of the argument `value`, and append the arrays that it contains to `arrays`."""
    if isinstance(value, _SEQUENCE_TYPES):
        return compute_arguments_key(value, arrays), _compute_attributes_key(value)
    if isinstance(value, dict):
        dictionary_keys = tuple(map(compute_value_key, value))
        return dictionary_keys, compute_arguments_key(value.values(), arrays), _compute_attributes_key(value)
    if isinstance(value, OperatorMixin):
        raise SymbolicArgument
    if is_array(value):
        arrays.append(array := convert_to_array(value, f"array {len(arrays) + 1}"))
        return array.shape, array.dtype
    if isinstance(value, set | bytearray):
        raise ArgumentError(
            f"jit cannot hash an argument of type {type(value).__name__}; pass arrays or hashable values"
        )
    return compute_value_key(value)


def _get_attributes(container: object) -> dict[str, object]:
    """Return the instance attributes of a list, tuple or dict, which only a subclass has."""
    attributes: dict[str, object] = vars(container) if type(container).__dictoffset__ else {}
    return {} if attributes is container else attributes


def _compute_attributes_key(container: object) -> Hashable:
    if type(container) in (list, tuple, dict):
        return None
    factory = container.default_factory if isinstance(container, defaultdict) else None
    return compute_value_key((factory, *_get_attributes(container).items()))


def replace_arrays(
    value: object, name: str, replace_array: Callable[[object, str], object], static_values: list[object]
) -> object:
    """Return a copy of `value` with each array replaced by `replace_array(array, name)`.

    Arrays are visited in the order of `compute_argument_key`. All other values are appended to `static_values`.
    """
    if not isinstance(value, list | tuple | dict):
        if is_array(value):
            return replace_array(value, name)
        static_values.append(value)
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    new_items = {key: replace_arrays(item, f"{name}.{key}", replace_array, static_values) for key, item in items}
    attributes = _get_attributes(value)
    static_values += type(value), *new_items, *attributes.values()
    if isinstance(value, tuple):
        result = getattr(value, "_make", type(value))(new_items.values())
        _get_attributes(result).update(attributes)
        return result
    return _rebuild_container(value, new_items)


def _rebuild_container(container: list[object] | dict[object, object], items: dict[object, object]) -> object:
    """Return a list or dict like `container` that holds `items`, without calling the constructor of a subclass."""
    if isinstance(container, list):
        new_list = list.__new__(type(container))
        _get_attributes(new_list).update(_get_attributes(container))
        list.extend(new_list, items.values())
        return new_list
    new_dict = dict.__new__(type(container))
    if type(container).__dictoffset__ and vars(container) is container:  # The class sets `self.__dict__ = self`.
        object.__setattr__(new_dict, "__dict__", new_dict)
    _get_attributes(new_dict).update(_get_attributes(container))
    if isinstance(container, defaultdict) and isinstance(new_dict, defaultdict):
        new_dict.default_factory = container.default_factory
    for key, item in items.items():
        if isinstance(new_dict, OrderedDict):
            OrderedDict.__setitem__(new_dict, key, item)
        else:
            dict.__setitem__(new_dict, key, item)
    return new_dict
