"""Rejects stages and operations that the machine does not support, before instruction selection."""

from collections.abc import Sequence

from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.codegen.pim.legalization import is_native_operation, legalize_nodes
from texpr.codegen.pim.machine import FORMATS
from texpr.errors import ScheduleError
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Buffer, Node
from texpr.ir.reduction import Reduce
from texpr.ir.stage import SliceStage, Sort
from texpr.limits import MAX_PIM_INSTRUCTIONS
from texpr.schedule.lower.tensorization import find_symbolic_size
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule
from texpr.schedule.target import COMMON_SCOPE_NAMES

_OTHER_TARGET_SUGGESTION = 'end the kernel before this stage, and build the rest for "host" or "davinci"'
_NO_COMPARE_MESSAGE = "the machine has no compare or select instruction"
DATA_MOVEMENT_OPS = ("load", "select", "within", "var", "item", "reduce")
"""Operations that only select or forward values, with no arithmetic."""
_SUPPORTED_DTYPE_NAMES = {name for names in FORMATS.values() for name in names}


def create_unsupported_error(
    stage_name: str,
    cause: str,
    suggestion: str = _OTHER_TARGET_SUGGESTION,
    error_type: type[ScheduleError] = ScheduleError,
) -> Exception:
    return error_type(f"cannot build {stage_name} for PIM\n  {cause}\n  Legal instead: {suggestion}.")


def create_program_length_error(stage_name: str, instruction_count: float) -> Exception:
    return create_unsupported_error(
        stage_name,
        "The machine has no branches, so all loops are unrolled, and the program would have about"
        f" {instruction_count:,.0f}"
        f" vector, matrix and transfer instructions; the limit is {MAX_PIM_INSTRUCTIONS:,}.",
        "build for part of the batch or image and call the kernel for each part, or vectorize a longer axis",
    )


def check_stages(graph: StageGraph) -> None:
    evaluator = ConstantEvaluator.from_graph(graph)
    for stage_schedule in graph.get_ordered_stages():
        _check_stage_schedule(stage_schedule)
        legalize_and_check_nodes(stage_schedule.name, stage_schedule.stage.body, evaluator)


def check_inputs(inputs: Sequence[Buffer]) -> None:
    """Reject symbolic sizes in `inputs`. Even an unused input is allocated in global memory."""
    for buffer in inputs:
        for size_variable in (var for extent in buffer.shape for var in extent.free_variables):
            raise _create_symbolic_size_error(buffer.name, size_variable.name)


def _create_symbolic_size_error(name: str, size_name: str) -> Exception:
    cause = f"{name} depends on the symbolic size {size_name}, and a program with no branches requires static shapes."
    return create_unsupported_error(name, cause, f"replace {size_name} with an integer extent, or use tx.jit")


def _check_stage_schedule(stage_schedule: StageSchedule) -> None:
    stage = stage_schedule.stage
    if (size_name := find_symbolic_size(stage)) is not None:
        raise _create_symbolic_size_error(stage_schedule.name, size_name)
    if isinstance(stage, Sort):
        raise create_unsupported_error(stage_schedule.name, f"The stage is a sort, and {_NO_COMPARE_MESSAGE}.")
    if isinstance(stage, SliceStage):
        raise create_unsupported_error(
            stage_schedule.name, "The stage is a scatter, and all addresses are fixed when the program is built."
        )
    if stage_schedule.scope not in COMMON_SCOPE_NAMES:
        raise create_unsupported_error(
            stage_schedule.name,
            f"The machine has no memory scope {stage_schedule.scope}.",
            f'{stage_schedule.script_reference}.buffer("local")',
        )
    for loop in stage_schedule.loops:
        if loop.instruction:
            raise create_unsupported_error(
                stage_schedule.name,
                f"The machine has no {loop.instruction} instruction.",
                "vectorize, which selects mvmul automatically",
            )


def legalize_and_check_nodes(stage_name: str, roots: Sequence[Node], evaluator: ConstantEvaluator) -> tuple[Node, ...]:
    """Return `roots` rewritten to native operations, or raise a `ScheduleError` that names `stage_name`."""
    for node in evaluator.iterate_runtime_nodes(roots):
        if isinstance(node, Reduce) and node.reducer.is_arg_reduction:
            raise create_unsupported_error(stage_name, f"It takes an {node.reducer.kind}, and {_NO_COMPARE_MESSAGE}.")
        if node.op in ("load", "fail") and not all(index in evaluator for index in node.args):
            raise create_unsupported_error(
                stage_name, "A load index depends on data, and all addresses are fixed when the program is built."
            )
    legalized_roots = legalize_nodes(roots, evaluator)
    for node in evaluator.iterate_runtime_nodes(legalized_roots):
        _check_node(stage_name, node, evaluator)
    return legalized_roots


def _check_node(stage_name: str, node: Node, evaluator: ConstantEvaluator) -> None:
    operand_dtypes = {operand.dtype for operand in (node, *node.args)}
    has_runtime_condition = node.op in ("select", "reduce") and node.args[0] not in evaluator
    if has_runtime_condition or (BOOL in operand_dtypes and node.op not in DATA_MOVEMENT_OPS):
        suggestion = f"tx.maximum, tx.minimum or tx.clip, or {_OTHER_TARGET_SUGGESTION}"
        raise create_unsupported_error(
            stage_name, f"The stage has a data-dependent condition, and {_NO_COMPARE_MESSAGE}.", suggestion
        )
    if node.op in DATA_MOVEMENT_OPS:
        return
    for dtype in operand_dtypes:
        if dtype.name not in _SUPPORTED_DTYPE_NAMES:
            raise create_unsupported_error(
                stage_name, f"The machine has no {dtype} arithmetic.", "float32 tensors, and vectorized reductions"
            )
    if node.op in ("div", "floordiv", "mod"):
        divisor_description = (
            "that depends on data"
            if node.args[1] not in evaluator
            else f"in [{node.args[1].lo}, {node.args[1].hi}] in {node.dtype} {node.op}"
        )
        raise create_unsupported_error(
            stage_name,
            f"The machine has no divide instruction,"
            f" and multiplication cannot replace a divisor {divisor_description}.",
        )
    if not is_native_operation(node):
        name = f"cast from {node.args[0].dtype} to {node.dtype}" if node.op == "cast" else node.op
        raise create_unsupported_error(stage_name, f"The machine has no {name} instruction.")
