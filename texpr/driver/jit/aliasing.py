"""In-place operators under `jit`. Tensors are immutable, so `a += b` rebinds `a`, where NumPy writes to its memory.

The results are equal unless an alias reads that memory afterwards. If the caller owns the memory, the operator is
rejected. Otherwise each tensor that shares the memory is invalidated, and a later use of such a tensor is an error.
"""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NoReturn

import numpy as np

from texpr.errors import DefinitionError
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import Buffer, Load, Node, collect_loads
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import Stage
from texpr.lang.tensor import Tensor


class _OverwrittenTensor(Tensor):
    """The class assigned to a tensor whose elements NumPy would have overwritten. Its shape and dtype remain valid."""

    original_tensor: Tensor
    error_message: str

    @property
    def buffer(self) -> NoReturn:  # type: ignore[override]
        raise DefinitionError(self.error_message)

    shape = property(lambda self: self.original_tensor.shape)
    dtype = property(lambda self: self.original_tensor.dtype)
    ndim = property(lambda self: self.original_tensor.ndim)

    def __len__(self) -> int:
        return len(self.original_tensor)

    def __repr__(self) -> str:
        return repr(self.original_tensor)


class InPlaceTracker:
    """Tracks the views and in-place operators of one trace."""

    def __init__(self, array_arguments: list[Tensor], is_captured: Callable[[object], bool]) -> None:
        self._argument_ids = set(map(id, array_arguments))
        self._is_captured = is_captured
        self._bases_by_view_id: dict[int, Tensor] = {}
        self._views_by_base_id: dict[int, list[Tensor]] = {}
        self._arrays_by_id: dict[int, object] = {}

    def record_array(self, array: object) -> None:
        """Record that the NumPy equivalent of `array` is mutable even if it is 0-d."""
        self._arrays_by_id[id(array)] = array

    def record_view(self, view: object, base: object) -> None:
        if (
            isinstance(view, Tensor)
            and isinstance(base, Tensor)
            and view is not base
            and id(view) not in self._bases_by_view_id
        ):
            self._bases_by_view_id[id(view)] = base
            self._views_by_base_id.setdefault(id(base), []).append(view)

    def apply_in_place(self, symbol: str, function: Callable[..., object], target: object, operand: object) -> object:
        """Return the result of `target <symbol>= operand`, and invalidate the aliases of `target`.

        The result is a tensor or `NotImplemented`.
        """
        assert isinstance(target, Tensor)
        view_chain = [target]
        while id(view_chain[-1]) in self._bases_by_view_id:
            view_chain.append(self._bases_by_view_id[id(view_chain[-1])])
        root = view_chain[-1]
        if (
            not target.ndim
            and root is target
            and id(root) not in self._argument_ids
            and id(root) not in self._arrays_by_id
        ):
            return NotImplemented  # In NumPy, `target` is a scalar, which is immutable.
        if id(root) in self._argument_ids or self._is_captured(root):
            root_description = f"the {'argument' if id(root) in self._argument_ids else 'captured tensor'} {root.name}"
            raise DefinitionError(
                f"{symbol}= would modify {root_description}{' through a view' * (root is not target)}, which jit"
                f" cannot write to;"
                f" write `a = a {symbol} b` instead of `a {symbol}= b`, and return the result"
            )
        result = function(target, operand)
        if not isinstance(result, Tensor):
            return result
        result = _convert_result(result, target, symbol)
        caller_frame = sys._getframe(2)
        message = (
            f"a tensor is used after {symbol}= at {caller_frame.f_code.co_filename}:{caller_frame.f_lineno}"
            f" modified it through"
            f" another name or view, which jit does not support; write `a = a {symbol} b` and use the new tensor,"
            " or update part of a tensor with tx.where"
        )
        for tensor in list(self._iterate_overlapping_tensors(view_chain)):
            _invalidate_tensor(tensor, message)
        return result

    def _iterate_overlapping_tensors(self, view_chain: list[Tensor]) -> Iterator[Tensor]:
        """Yield the tensors that may share an element with `view_chain[0]`, whose bases are `view_chain[1:]`."""
        yield from view_chain
        stack = list(self._views_by_base_id.get(id(view_chain[0]), ()))
        for view, base in pairwise(view_chain):
            stack += [
                sibling_view
                for sibling_view in self._views_by_base_id[id(base)]
                if sibling_view is not view and _can_overlap(view, sibling_view)
            ]
        while stack:
            yield (tensor := stack.pop())
            stack += self._views_by_base_id.get(id(tensor), ())


def _convert_result(result: Tensor, target: Tensor, symbol: str) -> Tensor:
    """Return `result` in the dtype of `target`, under NumPy's rules for an output."""
    hint = f"write `a = a {symbol} b` instead of `a {symbol}= b`"
    if result.buffer.shape != target.buffer.shape:
        raise DefinitionError(f"{symbol}= cannot store a result of shape {result.shape} in {target}; {hint}")
    if not target.buffer.dtype.is_float and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DefinitionError(f"{symbol}= cannot store a result of dtype {result.dtype} in {target}; {hint}")
    return Tensor((result if result.dtype == target.dtype else result.astype(target.dtype)).buffer)


def _get_buffer(tensor: Tensor) -> Buffer:
    return (tensor.original_tensor if isinstance(tensor, _OverwrittenTensor) else tensor).buffer


def _invalidate_tensor(tensor: Tensor, message: str) -> None:
    if not isinstance(tensor, _OverwrittenTensor):
        vars(tensor).update(original_tensor=Tensor(tensor.buffer), error_message=message)
        tensor.__class__ = _OverwrittenTensor


def _collect_view_loads(view: Tensor) -> list[Load]:
    stage = _get_buffer(view).data_source
    return collect_loads(stage.body) if isinstance(stage, Stage) else []


def _can_overlap(left_view: Tensor, right_view: Tensor) -> bool:
    """Return whether `left_view` and `right_view` may read the same element of their common base."""
    left_loads, right_loads = map(_collect_view_loads, (left_view, right_view))
    if len(left_loads) != 1 or len(right_loads) != 1:
        return True
    return all(map(_can_be_equal, left_loads[0].args, right_loads[0].args))


def _can_be_equal(left_index: Node, right_index: Node) -> bool:
    difference = get_affine_form(simplify_node(left_index)) - get_affine_form(simplify_node(right_index))
    lower_bound, upper_bound = difference.compute_bounds()
    return lower_bound <= 0 <= upper_bound and difference.offset % (math.gcd(*difference.terms.values()) or 1) == 0
