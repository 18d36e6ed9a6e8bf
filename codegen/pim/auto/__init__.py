"""The automatic scheduler for PIM. It inspects only the structure of stages and applies only public primitives."""

from texpr.codegen.pim.auto.features import PIMContext
from texpr.codegen.pim.auto.layers import schedule_layers
from texpr.codegen.pim.auto.machine import PIMMachine
from texpr.codegen.pim.auto.stages import split_and_inline_stages
from texpr.codegen.pim.auto.tiles import schedule_vector_stage
from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.codegen.pim.legality import check_stages
from texpr.codegen.pim.target import PIM
from texpr.schedule.choices import ChoiceFunction, choose_default
from texpr.schedule.schedule import Outputs, Schedule


def create_schedule(outputs: Outputs, target: PIM, choose: ChoiceFunction = choose_default) -> Schedule:
    schedule = Schedule(outputs)
    check_stages(schedule.graph)
    context = PIMContext(
        schedule,
        PIMMachine(core_count=target.cores, target=target),
        choose,
        ConstantEvaluator.from_graph(schedule.graph),
    )
    split_and_inline_stages(context)
    stages = [
        context.extract_features(stage_schedule.name)
        for stage_schedule in schedule.graph.get_ordered_stages()
        if not stage_schedule.is_inlined
    ]
    schedule_layers([features for features in stages if features.column_grouping is not None])
    for features in stages:
        if features.column_grouping is None and features.element_count:
            schedule_vector_stage(features)
    return schedule
