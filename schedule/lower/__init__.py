"""Lower a stage graph to a loop IR program."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from texpr.ir.expr import collect_loads
from texpr.ir.pass_manager import Pass, ProgramPass, create_body_pass, run_pass, run_passes
from texpr.ir.printer import format_program
from texpr.ir.statements import Program, collect_expressions
from texpr.ir.verifier import is_verification_enabled, verify_definition, verify_program
from texpr.progress import track_progress
from texpr.schedule.lower.assemble import GroupWrapper, assemble_stages, create_stage_lowering
from texpr.schedule.lower.bounds_inference import infer_bounds
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.reductions import UnrolledReductionLowering
from texpr.schedule.lower.sort_scatter import SelectionNetworkLowering
from texpr.schedule.lower.stage_lowering import StageLowering
from texpr.schedule.lower.storage import lower_storage
from texpr.schedule.lower.tensorization import create_tile_lowerings
from texpr.schedule.passes.checks import insert_bounds_checks
from texpr.schedule.passes.loop_kinds import legalize_loop_kinds
from texpr.schedule.passes.tighten import tighten_loop_bounds
from texpr.schedule.state.stage_graph import StageGraph


def _declare_constants(program: Program) -> Program:
    """Add the constant tables that lowering generated to `program.sources`."""
    loaded_buffers = (load.buffer for load in collect_loads(collect_expressions(program.body)))
    constant_buffers = (buffer for buffer in loaded_buffers if buffer.is_constant)
    return replace(program, sources=tuple(dict.fromkeys((*program.sources, *constant_buffers))))


LEGALIZE_LOOP_KINDS = create_body_pass(legalize_loop_kinds)
LOWERING_PASSES: Sequence[ProgramPass] = (
    create_body_pass(insert_bounds_checks),
    LEGALIZE_LOOP_KINDS,
    create_body_pass(tighten_loop_bounds),
    Pass("declare_constants", _declare_constants, format_program),
)
"""The passes that complete the result of `create_loop_program` or `create_tile_program`."""


def lower_graph(graph: StageGraph, wrap_group: GroupWrapper | None = None) -> Program:
    """Return the scalar loop nest of `graph`, after `LOWERING_PASSES`."""
    return run_passes(LOWERING_PASSES, create_loop_program(graph, wrap_group))


def create_loop_program(graph: StageGraph, wrap_group: GroupWrapper | None = None) -> Program:
    """Convert `graph` to a scalar loop nest."""
    return _run_conversion("create_loop_program", _create_scalar_lowerings, graph, wrap_group)


def create_tile_program(graph: StageGraph) -> Program:
    """Convert `graph` for an accelerator: the nest rooted at each vectorized axis becomes one `TileAssign`."""
    return _run_conversion("create_tile_program", create_tile_lowerings, graph, None)


def _create_scalar_lowerings(graph: StageGraph) -> list[StageLowering]:
    nests = infer_bounds(graph)
    nest_counts = Counter(var for nest in nests for var in nest.path)

    def create_lowering(nest: Nest) -> StageLowering:
        if UnrolledReductionLowering.can_lower_nest(nest, nest_counts):
            return UnrolledReductionLowering(nest)
        if SelectionNetworkLowering.can_lower_nest(nest):
            return SelectionNetworkLowering(nest, nest_counts)
        return create_stage_lowering(nest)

    return list(map(create_lowering, track_progress("lowering", nests)))


def _run_conversion(
    name: str,
    create_lowerings: Callable[[StageGraph], Sequence[StageLowering]],
    graph: StageGraph,
    wrap_group: GroupWrapper | None,
) -> Program:
    def create_program(graph: StageGraph) -> Program:
        lowerings = create_lowerings(graph)
        body = lower_storage(assemble_stages(lowerings, wrap_group), [lowering.nest for lowering in lowerings])
        return Program(tuple(graph.sources.values()), graph.outputs, graph.preconditions, body)

    if is_verification_enabled():
        verify_definition(stage_schedule.stage for stage_schedule in graph.get_ordered_stages())
    return run_pass(Pass(name, create_program, format_program, partial(verify_program, may_have_failures=True)), graph)
