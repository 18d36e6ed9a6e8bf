"""The automatic scheduler. It inspects only the structure of stages and applies only public primitives."""

from texpr.schedule.auto.algebra import rewrite_contractions
from texpr.schedule.auto.algorithms import select_algorithms
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.epilogues import find_epilogues
from texpr.schedule.auto.groups import schedule_groups
from texpr.schedule.auto.hoisting import hoist_functions
from texpr.schedule.auto.inlining import inline_cheap_stages
from texpr.schedule.auto.layouts import select_layouts
from texpr.schedule.auto.outputs import cache_consumed_outputs
from texpr.schedule.auto.packed_dot import select_packed_dot_products
from texpr.schedule.auto.scans import select_scans
from texpr.schedule.auto.wavefront import schedule_wavefronts
from texpr.schedule.choices import ChoiceFunction, choose_default
from texpr.schedule.cpu_machine import CPUMachine
from texpr.schedule.schedule import Outputs, Schedule


def create_schedule(outputs: Outputs, machine: CPUMachine, choose: ChoiceFunction = choose_default) -> Schedule:
    context = CPUContext(Schedule(outputs), machine, choose)
    cache_consumed_outputs(context)
    hoist_functions(context)
    select_packed_dot_products(context)
    inline_cheap_stages(context, find_epilogues(context))
    rewrite_contractions(context)
    select_scans(context)
    select_layouts(context)
    unfused_names = select_algorithms(context)
    select_layouts(context)
    schedule_groups(context, schedule_wavefronts(context), unfused_names)
    return context.schedule
