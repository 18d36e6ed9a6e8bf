"""Use packed dot-product instructions for contractions of narrow integers, on machines that have them."""

import math
from contextlib import suppress

from texpr.analysis.contraction import match_integer_product
from texpr.errors import ScheduleError
from texpr.ir.expr import Load
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import estimate_extent, estimate_size
from texpr.schedule.auto.register_tiles import find_reuse_axes
from texpr.schedule.primitives.packed_dot import PackedDotProduct
from texpr.schedule.state.stage_schedule import StageSchedule


def select_packed_dot_products(context: CPUContext) -> None:
    for stage_schedule in context.graph.get_ordered_stages() if context.machine.terms_per_word > 1 else ():
        if stage_schedule.stage.reduction and match_integer_product(stage_schedule.stage.reduction) is not None:
            _try_packed_dot_product(context, stage_schedule)


def _try_packed_dot_product(context: CPUContext, stage_schedule: StageSchedule) -> None:
    for producer in filter(_is_widening_cast, context.graph.get_producers(stage_schedule)):
        if not producer.is_inlined and not context.graph.is_output(producer):
            context.schedule[producer.name].compute_inline()
    dot_product, features = (
        PackedDotProduct.create_from_stage(context.graph, stage_schedule),
        context.extract_features(stage_schedule.name),
    )
    if dot_product is None or estimate_extent(dot_product.packed_axis) < 2 or not find_reuse_axes(context, features):
        return
    runtime_buffers = [load.buffer for load in features.loads if not context.is_constant(load.buffer)]
    is_profitable = all(
        features.iteration_count >= context.costs.min_packed_dot_uses * math.prod(map(estimate_size, buffer.shape))
        for buffer in runtime_buffers
    )
    if context.choose_flag(stage_schedule.name, "words", is_profitable):
        with suppress(ScheduleError):
            context.get_stage(features).algorithm(
                "words", size=context.machine.terms_per_word if dot_product.can_pack_terms(4) else 2
            )


def _is_widening_cast(stage_schedule: StageSchedule) -> bool:
    value = stage_schedule.stage.body[0]
    is_cast = (
        stage_schedule.stage.is_pure_definition
        and len(stage_schedule.stage.body) == 1
        and value.op == "cast"
        and isinstance(value.args[0], Load)
    )
    return is_cast and value.args[0].dtype.is_integer and value.args[0].dtype.bits < value.dtype.bits
