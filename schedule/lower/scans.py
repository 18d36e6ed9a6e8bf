"""Lower a scan: a prefix network in each vector, a carry between vectors, and two passes for several threads."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from texpr.errors import ScheduleError
from texpr.ir.builder import BlockBuilder
from texpr.ir.expr import FALSE, TRUE, ZERO, Buffer, Load, Node, create_node, create_select
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.stage import Scan
from texpr.ir.statements import Block
from texpr.schedule.analysis.scans import AssociativeStep, Update, match_associative_step
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.stage_lowering import StageLowering
from texpr.schedule.lower.statements import emit_assignment

_BLOCK_STEPS = 2048
"""The number of steps that are computed again in the defined order if one of their results is not finite."""


def _shuffle_update(update: Sequence[Node], source_lane: Node) -> Update:
    return tuple(
        operand if operand.is_const else create_node("shuffle", operand.dtype, (operand, source_lane))
        for operand in update
    )


def _is_finite(value: Node) -> Node:
    return value.apply_unary("abs") < math.inf


class ScanLowering(StageLowering):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        scan, options = nest.stage_schedule.stage, nest.stage_schedule.algorithm[1]
        assert isinstance(scan, Scan)
        self.scan, self.builder = scan, BlockBuilder()
        self.lane_count, self.thread_count = options.get("lanes", 8), options.get("threads", 1)
        self.initial_value, self.step, *self.results = nest.substitute_axes(nest.body)
        self.associative_step = self._match_step()

    def _match_step(self) -> AssociativeStep:
        associative_step = match_associative_step(self.step, self.scan.state)
        if associative_step is None:  # Inlining has removed the dependence on the state.
            raise ScheduleError(f"cannot scan {self.scan.name}\n  Its step does not depend on the previous element.")
        return associative_step

    def emit_body(self) -> Block:
        builder, scan = self.builder, self.scan
        step_count = simplify_node(scan.slice_axis.extent)
        with builder.emit_if(scan.axes[scan.dim].extent > 0):
            state = builder.allocate_array("state", scan.state.dtype)[()]
            emit_assignment(builder, [state], [self.initial_value])
            self._store_results(ZERO, state)
            if self.nest.stage_schedule.algorithm[0] == "serial":
                self._emit_serial_steps(state, ZERO, step_count, should_store=True)
            elif self.thread_count > 1:
                self._emit_shares(state, step_count)
            else:
                self._emit_steps(state, ZERO, step_count)
        return builder.get_block() if self.nest.outputs else ()

    def _store_results(self, position: Node, state: Node) -> None:
        scan, nest = self.scan, self.nest
        values = {scan.axes[scan.dim]: position, scan.state: state}
        results = [self.results[scan.outputs.index(out)] for out in nest.outputs]
        emit_assignment(
            self.builder,
            substitute_variables(nest.substitute_axes([out[scan.axes] for out in nest.outputs]), values),
            substitute_variables(results, values),
        )

    def _emit_shares(self, state: Load, step_count: Node) -> None:
        """Compose the updates of each thread's share, carry the state across the shares, and then finish each."""
        builder, step, share_count = self.builder, self.associative_step, self.thread_count
        share_length = create_ceil_div(step_count, share_count * self.lane_count) * self.lane_count
        totals = [builder.allocate_array("totals", state.dtype, share_count) for _ in step.update]
        states = builder.allocate_array("states", state.dtype, share_count)

        def get_share(index: Node) -> tuple[Node, Node]:
            return index * share_length, (step_count - index * share_length).min(share_length).max(0)

        with builder.emit_for("share", share_count - 1, "parallel") as i:
            builder.emit_tuple_assign([total[i] for total in totals], self._compose_steps(*get_share(i)))
        builder.emit_assign(states[0], state)
        with builder.emit_for("share", share_count - 1) as i:
            builder.emit_assign(state, step.apply_update(states[i], [total[i] for total in totals]))
            with builder.emit_if(~_is_finite(state) if step.is_rearranged else FALSE):
                builder.emit_assign(state, states[i])
                self._emit_serial_steps(state, *get_share(i), should_store=False)
            builder.emit_assign(states[i + 1], state)
        with builder.emit_for("share", share_count, "parallel") as i:
            self._emit_steps(builder.allocate_scalar("state", states[i]), *get_share(i))

    def _emit_serial_steps(self, state: Load, start: Node, step_count: Node, should_store: bool) -> None:
        with self.builder.emit_for("step", step_count) as i:
            values = {self.scan.slice_axis: start + i, self.scan.state: state}
            emit_assignment(self.builder, [state], substitute_variables([self.step], values))
            if should_store:
                self._store_results(start + i + 1, state)

    def _compose_lanes(self, position: Node, is_active: Node, lane: Node) -> Update:
        """Return, in each lane, the composition of the updates at `position` in that lane and all earlier lanes."""
        builder, step = self.builder, self.associative_step
        operands = substitute_variables(step.update, {self.scan.slice_axis: position})
        variables = [builder.allocate_array("update", operand.dtype)[()] for operand in operands]
        emit_assignment(
            builder,
            variables,
            [create_select(is_active, *operand_pair) for operand_pair in zip(operands, step.identity)],
        )
        update: Update = tuple(variables)
        # In Sklansky's network, only the last shuffles cross the halves of a register.
        for distance in (1 << level for level in range(self.lane_count.bit_length() - 1)):
            earlier_update = _shuffle_update(update, lane // (2 * distance) * (2 * distance) + distance - 1)
            update = tuple(
                create_select(lane % (2 * distance) >= distance, *operand_pair)
                for operand_pair in zip(step.compose_updates(earlier_update, update), update)
            )
        return update

    def _allocate_vector(self, name: str, value: Node) -> Buffer:
        vector = self.builder.allocate_array(name, value.dtype, self.lane_count)
        with self.builder.emit_for("lane", self.lane_count, "vectorized") as lane:
            self.builder.emit_assign(vector[lane], value)
        return vector

    @contextmanager
    def _open_block_loop(self, start: Node, step_count: Node) -> Iterator[tuple[Node, Node]]:
        block_length = _BLOCK_STEPS if self.associative_step.is_rearranged else max(step_count.hi, 1)
        with self.builder.emit_for("block", create_ceil_div(step_count, block_length)) as i:
            yield start + i * block_length, simplify_node((step_count - i * block_length).min(block_length))

    @contextmanager
    def _open_vector_loop(self, start: Node, step_count: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Open a loop over vectors of steps, and yield the position, whether it is in range, and the lane."""
        with (
            self.builder.emit_for("vector", create_ceil_div(step_count, self.lane_count)) as i,
            self.builder.emit_for("lane", self.lane_count, "vectorized") as lane,
        ):
            yield start + i * self.lane_count + lane, i * self.lane_count + lane < step_count, lane

    def _compose_steps(self, start: Node, step_count: Node) -> Update:
        """Return the composition of `step_count` updates from `start`."""
        builder, step = self.builder, self.associative_step
        totals = [self._allocate_vector("total", value) for value in step.identity]
        with self._open_block_loop(start, step_count) as block:
            with self._open_vector_loop(*block) as (position, is_active, lane):
                update = _shuffle_update(self._compose_lanes(position, is_active, lane), ZERO + self.lane_count - 1)
                total = [vector[lane] for vector in totals]
                builder.emit_tuple_assign(total, step.compose_updates(total, update))
            with builder.emit_for("lane", self.lane_count * step.is_rearranged, "vectorized") as lane:
                if step.is_rearranged:  # A decaying scale would otherwise stay subnormal, which is slow on some CPUs.
                    scale, min_normal = totals[0][lane], float(np.finfo(totals[0].dtype.numpy).tiny)
                    builder.emit_assign(scale, create_select(scale.apply_unary("abs") < min_normal, 0, scale))
        return tuple(vector[0] for vector in totals)

    def _emit_steps(self, state: Load, start: Node, step_count: Node) -> None:
        """Store the results of `step_count` steps from `start`, given the `state` before them."""
        builder, step = self.builder, self.associative_step
        with self._open_block_loop(start, step_count) as block:
            carry = self._allocate_vector("carry", state)
            # `zeros` becomes NaN in each lane that has held a non-finite state.
            zeros = self._allocate_vector("zeros", state.coerce_operand(0))
            with self._open_vector_loop(*block) as (position, is_active, lane):
                update = self._compose_lanes(position, is_active, lane)
                new_state = builder.allocate_array("new_state", state.dtype)[()]
                last_update = _shuffle_update(update, ZERO + self.lane_count - 1)
                builder.emit_tuple_assign(
                    [new_state, carry[lane]], [step.apply_update(carry[lane], x) for x in (update, last_update)]
                )
                if step.is_rearranged:
                    builder.emit_assign(zeros[lane], new_state * 0 + zeros[lane])
                with builder.emit_if(is_active):
                    self._store_results(position + 1, new_state)
            is_finite = builder.allocate_scalar("is_finite", TRUE)
            with builder.emit_for("lane", self.lane_count * step.is_rearranged) as lane:
                builder.emit_assign(is_finite, is_finite & zeros[lane].eq(0))
            with builder.emit_if(is_finite):
                builder.emit_assign(state, carry[0])
            with builder.emit_if(~is_finite if step.is_rearranged else FALSE):
                self._emit_serial_steps(state, *block, should_store=True)
