"""State shared by all passes of the automatic scheduler."""

from dataclasses import dataclass

from texpr.ir.expr import Buffer
from texpr.schedule.auto.features import BaseStageFeatures, StageFeatures
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.choices import ChoiceFunction
from texpr.schedule.cpu_machine import CPUCostParameters, CPUMachine
from texpr.schedule.machine import CostParameters, MachineDescription, VectorMachine
from texpr.schedule.schedule import Schedule
from texpr.schedule.stage import Stage
from texpr.schedule.state.stage_graph import StageGraph


@dataclass(frozen=True)
class SchedulerContext:
    schedule: Schedule
    machine: MachineDescription
    choose_option: ChoiceFunction

    @property
    def graph(self) -> StageGraph:
        return self.schedule.graph

    def get_stage(self, features: BaseStageFeatures) -> Stage:
        return self.schedule[features.name]

    def choose_flag(self, stage_name: str, choice_name: str, default: bool) -> bool:
        return self.choose_option(f"{stage_name}.{choice_name}", (False, True), default)


@dataclass(frozen=True)
class VectorContext(SchedulerContext):
    machine: VectorMachine

    @property
    def costs(self) -> CostParameters:
        return self.machine.costs

    def extract_features(self, name: str) -> StageFeatures:
        return StageFeatures(self.graph, name, self.costs)

    def is_constant(self, buffer: Buffer) -> bool:
        """Return whether the values of `buffer` are known at build time, so that copying it has no run-time cost."""
        worklist = [buffer]
        for pending_buffer in worklist:
            writer = self.graph.get_writer(pending_buffer)
            if pending_buffer.element_count is None or not (writer or pending_buffer.is_constant):
                return False
            worklist += writer.stage.inputs if writer else ()
            if len(worklist) > self.costs.max_constant_stages:
                return False
        return True

    def get_lane_count(self, stage: StageFeatures | FusedStage) -> int:
        """Return the lanes per register for the narrowest element type of `stage`."""
        return self.machine.vector_bytes // stage.element_bytes


@dataclass(frozen=True)
class CPUContext(VectorContext):
    machine: CPUMachine

    @property
    def costs(self) -> CPUCostParameters:
        return self.machine.costs
