"""Rewrite a sum of products of narrow integers as dot products of operands packed into 32-bit words."""

import math
from dataclasses import dataclass
from functools import reduce

from texpr.analysis.bounds_checking import can_speculate
from texpr.analysis.contraction import match_integer_product, split_zero_guards, strip_range_preserving_casts
from texpr.errors import ScheduleError
from texpr.ir.dtypes import INT32, SIGNED_DTYPES, UNSIGNED_DTYPES
from texpr.ir.expr import (
    TRUE,
    Buffer,
    Load,
    Node,
    Var,
    copy_axis,
    create_axis,
    create_const,
    create_node,
    create_select,
)
from texpr.ir.reduction import Reduction, as_reduce, create_builtin_reduction
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.primitives.rfactor import replace_reduction_results
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule

_FACTOR_DTYPES = {
    2: (SIGNED_DTYPES[8], UNSIGNED_DTYPES[8], SIGNED_DTYPES[16]),
    4: (SIGNED_DTYPES[8], UNSIGNED_DTYPES[8]),
}
"""The supported operand dtypes, keyed by the number of terms per word."""
_PACKED_ONES, _PACKED_SIGN_BITS = create_const(0x01010101, INT32), create_const(0x80808080, INT32)
_ZERO_WORD = create_const(0, INT32)


@dataclass(frozen=True)
class _Factor:
    """An operand of the product: `load` where `guard` is true, and 0 elsewhere."""

    load: Load
    guard: Node

    @staticmethod
    def create_from_node(value: Node) -> _Factor | None:
        value, guards = split_zero_guards(strip_range_preserving_casts(value))
        load = strip_range_preserving_casts(value)
        if isinstance(load, Load) and load.dtype in _FACTOR_DTYPES[2] and len(guards) <= 1:
            return _Factor(load, guards[0] if guards else TRUE)
        return None

    def is_indexed_by_axis(self, var: Var) -> bool:
        return [node for node in (*self.load.args, self.guard) if var in node.free_variables] == [var]


@dataclass(frozen=True)
class PackedDotProduct:
    reduction: Reduction
    factors: tuple[_Factor, _Factor]
    packed_axis: Var  # the reduction axis whose elements are packed into words

    @staticmethod
    def create_from_stage(graph: StageGraph, stage_schedule: StageSchedule) -> PackedDotProduct | None:
        if stage_schedule.stage.reduction is None:
            return None
        reduction = Reduction.from_node(
            as_reduce(expand_inlined_loads(graph, stage_schedule.name, [stage_schedule.stage.reduction.to_node()])[0])
        )
        if (product := match_integer_product(reduction)) is None or not _can_accumulate_in_int32(reduction, product):
            return None
        a, b = map(_Factor.create_from_node, product.args)
        if a is None or b is None:
            return None
        candidate_axes = [
            var
            for var in reduction.axes
            if a.is_indexed_by_axis(var) and b.is_indexed_by_axis(var) and var not in reduction.where.free_variables
        ]
        return (
            PackedDotProduct(reduction, (a, b), max(candidate_axes, key=lambda var: var.hi)) if candidate_axes else None
        )

    def can_pack_terms(self, terms_per_word: int) -> bool:
        """Return whether `terms_per_word` terms of each factor fit in one word."""
        return all(factor.load.dtype in _FACTOR_DTYPES.get(terms_per_word, ()) for factor in self.factors)


def _can_accumulate_in_int32(reduction: Reduction, product: Node) -> bool:
    """Return whether `reduction` either wraps as int32 does or cannot overflow int32."""
    max_magnitude = max(-product.lo, product.hi) * math.prod(var.hi + 1 for var in reduction.axes)
    return product.dtype.bits >= 32 and (reduction.terms[0].dtype.bits == 32 or max_magnitude <= INT32.limits[1])


def rewrite_as_packed_dot(graph: StageGraph, stage_schedule: StageSchedule, terms_per_word: int) -> None:
    dot_product = PackedDotProduct.create_from_stage(graph, stage_schedule)
    if (
        dot_product is None
        or not dot_product.can_pack_terms(terms_per_word)
        or not can_speculate(dot_product.reduction.to_node())
    ):
        raise ScheduleError(
            f'cannot apply the "words" algorithm with size={terms_per_word} to {stage_schedule.name}\n'
            "  It requires a 32-bit sum of products of two loads, both indexed directly by one reduction axis.\n"
            "  The loads must be int8 or uint8 for size=4, and may be int16 for size=2."
        )
    word_axis = copy_axis(
        dot_product.packed_axis, extent=create_ceil_div(dot_product.packed_axis.extent, terms_per_word)
    )
    # The byte dot product takes one unsigned and one signed operand. If both have the same signedness, offset one by
    # 128 first.
    lhs_factor, rhs_factor = sorted(dot_product.factors, key=lambda factor: factor.load.dtype.kind == "int")
    offset_factor_index = (
        None
        if terms_per_word == 2 or lhs_factor.load.dtype is not rhs_factor.load.dtype
        else int(lhs_factor.load.dtype.kind == "uint")
    )
    words = [
        _pack_factor(
            graph,
            factor,
            dot_product.packed_axis,
            word_axis,
            terms_per_word,
            _PACKED_SIGN_BITS if index == offset_factor_index else _ZERO_WORD,
        )
        for index, factor in enumerate((lhs_factor, rhs_factor))
    ]
    axes = [word_axis if var is dot_product.packed_axis else var for var in dot_product.reduction.axes]

    def create_dot_sum(a: Node, b: Node) -> Node:
        return create_builtin_reduction(
            "sum", axes, create_node(f"dot{terms_per_word}", INT32, (a, b, _ZERO_WORD)), dot_product.reduction.where
        ).create_results()[0]

    result = create_dot_sum(*words)
    if offset_factor_index is not None:
        correction, offset = (
            (create_dot_sum(words[0], _PACKED_ONES), -128)
            if offset_factor_index
            else (create_dot_sum(_PACKED_ONES, words[1]), 128)
        )
        result = (
            _materialize_sum(graph, stage_schedule, "shifted", result)
            - _materialize_sum(graph, stage_schedule, "unshifted", correction) * offset
        )
    graph.redefine_stage(stage_schedule, replace_reduction_results(stage_schedule, [result]))


def _pack_factor(
    graph: StageGraph, factor: _Factor, packed_axis: Var, word_axis: Var, terms_per_word: int, xor_mask: Node
) -> Node:
    """Add a stage that packs `factor` into words, and return the word at `word_axis`. Tail terms are 0."""
    source_buffer: Buffer = factor.load.buffer
    dim, term_bits = factor.load.args.index(packed_axis), 32 // terms_per_word
    axes = [
        create_axis(f"i{i}", word_axis.extent if i == dim else extent) for i, extent in enumerate(source_buffer.shape)
    ]

    def pack_term(term_index: int) -> Node:
        element_index = axes[dim] * terms_per_word + term_index
        is_valid_term = (element_index < packed_axis.extent) & (element_index < source_buffer.shape[dim])
        element = create_select(
            is_valid_term, source_buffer[[*axes[:dim], element_index, *axes[dim + 1 :]]].cast(INT32), 0
        )
        return (element & (1 << term_bits) - 1) << term_bits * term_index

    word = reduce(Node.__or__, map(pack_term, range(terms_per_word)))
    (packed_buffer,) = graph.define_stage(
        f"{source_buffer.name}.words", axes, [word if xor_mask is _ZERO_WORD else word ^ xor_mask]
    ).stage.outputs
    return create_select(
        factor.guard, packed_buffer[substitute_variables(factor.load.args, {packed_axis: word_axis})], xor_mask
    )


def _materialize_sum(graph: StageGraph, stage_schedule: StageSchedule, suffix: str, sum_node: Node) -> Node:
    axes = [var for var in stage_schedule.stage.axes if var in simplify_node(sum_node).free_variables]
    return graph.define_stage(f"{stage_schedule.name}.{suffix}", axes, [sum_node]).stage.outputs[0][axes]
