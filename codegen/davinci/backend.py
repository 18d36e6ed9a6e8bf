"""The DaVinci back end, with the scopes and intrinsics that schedules can use."""

import json
from collections.abc import Sequence

from texpr.codegen.backend import Backend, CostUnit, Outputs
from texpr.codegen.davinci.target import DaVinci
from texpr.codegen.executable import CompilationUnit, Executable
from texpr.ir.dtypes import BOOL, FLOAT16, FLOAT32, SIGNED_DTYPES, UNSIGNED_DTYPES
from texpr.schedule.choices import ChoiceFunction
from texpr.schedule.schedule import Schedule
from texpr.schedule.target import Intrinsic, MemoryScope


class DaVinciBackend(Backend):
    name = "davinci"
    display_name = "DaVinci"
    cost_unit: CostUnit = "cycles"
    scopes = (
        MemoryScope("ub"),
        MemoryScope("l1", is_written_by_tiles=True),
        MemoryScope("l0a"),
        MemoryScope("l0b"),
        MemoryScope("l0c"),
    )
    intrinsics = (
        Intrinsic("mad", "sum", accumulator_scope="l0c"),
        Intrinsic("viou"),
        Intrinsic("vrpac"),
        Intrinsic("vaadd"),
        Intrinsic("set_cmpmask"),
        Intrinsic("rpn_cor", "sequential"),
        Intrinsic("atomic_add", "atomic_sum", accumulator_scope="global", dtypes=(FLOAT32,)),
        # A proposal's score is float16, which must represent every sort key exactly.
        Intrinsic("proposal", "sort", dtypes=(FLOAT16, SIGNED_DTYPES[8], UNSIGNED_DTYPES[8], BOOL)),
    )

    def __init__(self, target: DaVinci) -> None:
        self._target = target

    def create_schedule(self, outputs: Outputs, choose: ChoiceFunction) -> Schedule:
        from texpr.codegen.davinci import auto

        return auto.create_schedule(outputs, self._target, choose)

    def compile_program(self, unit: CompilationUnit) -> Sequence[bytes]:
        from texpr.codegen.davinci.compile import compile_listing

        listing = compile_listing(unit.get_graph(), unit.inputs, self._target.cores, comment_level=0)
        return listing.text.encode(), json.dumps(listing.trap_descriptions).encode()

    def load_executable(self, unit: CompilationUnit, blobs: Sequence[bytes]) -> Executable:
        from texpr.codegen.davinci.executable import DaVinciExecutable

        text, trap_descriptions = blobs
        return DaVinciExecutable(unit, self._target.cores, text.decode(), json.loads(trap_descriptions))

    def get_cache_key(self, unit: CompilationUnit) -> str | None:
        """Return None if `unit` has constants: a listing embeds their values, which may be private or large."""
        return None if unit.constants else ""
