"""Tests of liveness analysis, against the execution trace of a loop nest."""

from contextlib import nullcontext
from itertools import combinations, combinations_with_replacement, product

from texpr.analysis.liveness import LivenessAnalysis, LiveRange

# In `PROGRAM`, each integer is a step index. Each list is a loop, whose first element is its header.
PROGRAM = [1, 2, [3, 4, [5, 6, 7], 8], 9]
SCOPE_ENDS = {1: 9, 3: 8, 5: 7}  # Maps each allocation step to the last step of its block.


def record_block(liveness, block, allocation_step, use_steps):
    for statement in block:
        liveness.advance_step()
        with liveness.enter_loop() if isinstance(statement, list) else nullcontext():
            record_step(liveness, allocation_step, use_steps)
            record_block(liveness, statement[1:] if isinstance(statement, list) else [], allocation_step, use_steps)


def record_step(liveness, allocation_step, use_steps):
    if liveness.step == allocation_step:
        liveness.record_allocation("A")
    if liveness.step in use_steps:
        liveness.record_use("A")


def trace_steps(block):
    """Return the executed steps of `block`, with two iterations of each loop."""
    return [
        step
        for statement in block
        for step in (trace_steps(statement) * 2 if isinstance(statement, list) else [statement])
    ]


def enumerate_live_steps(allocation_step, use_steps):
    """Return the steps that execute between two uses of one allocation, inclusive."""
    live_steps, steps_since_use = set(), None
    for step in trace_steps(PROGRAM):
        if step == allocation_step:
            steps_since_use = None
        elif step in use_steps:
            live_steps.update([step, *(steps_since_use or ())])
            steps_since_use = []
        elif steps_since_use is not None:
            steps_since_use.append(step)
    return live_steps


def test_live_range_is_the_set_of_steps_between_uses_in_the_trace():
    for allocation_step, last_step in SCOPE_ENDS.items():
        for use_steps in combinations_with_replacement(range(allocation_step + 1, last_step + 1), 2):
            liveness = LivenessAnalysis()
            record_block(liveness, PROGRAM, allocation_step, use_steps)
            actual = {step for step in range(11) if step in liveness.live_ranges["A"]}
            assert actual == enumerate_live_steps(allocation_step, use_steps), (allocation_step, use_steps)


def test_loop_use_and_first_step_extend_the_range_and_allocation_does_not():
    liveness = LivenessAnalysis()
    liveness.advance_step()
    with liveness.enter_loop():
        liveness.advance_step()
        for buffer_name in ("double_buffer", "unused"):
            liveness.record_allocation(buffer_name)
        liveness.record_loop_use("double_buffer")
        liveness.advance_step()
    liveness.record_use("loop_bound", first_step=2)
    assert liveness.live_ranges == {"double_buffer": LiveRange(1, 3), "loop_bound": LiveRange(2, 3)}


def test_overlap_and_bitmasks_match_set_intersection():
    for lhs_bounds, rhs_bounds in product(combinations(range(5), 2), repeat=2):
        a, b = (LiveRange(start, stop - 1) for start, stop in (lhs_bounds, rhs_bounds))
        expected = not set(range(*lhs_bounds)).isdisjoint(range(*rhs_bounds))
        assert a.has_overlap(b) == bool(a.to_bitmask() & b.to_bitmask()) == expected
