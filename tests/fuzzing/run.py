"""One fuzzing case: a program, a schedule, and a comparison with `tx.evaluate`."""

import random
from collections import Counter
from functools import partial

import numpy as np

import texpr as tx
from tests.fuzzing.davinci import DaVinciProgram, tensorize_matched_stages
from tests.fuzzing.programs import Program
from tests.fuzzing.schedules import LOOP_PRIMITIVES, generate_call, schedule_every_stage
from tests.guard_pages import copy_with_guard_pages
from texpr.codegen.davinci.compile import compile_graph
from texpr.codegen.davinci.scopes import legalize_cube_scopes
from texpr.ir.pass_manager import run_passes
from texpr.schedule.lower import LOWERING_PASSES, create_tile_program

TARGETS = [tx.Host()] * 3 + [host for level in "23" if (host := tx.Host(cpu=f"x86-64-v{level}")).can_run_locally]


def try_primitive(schedule, target, attempted_counts, accepted_counts, stage, primitive, *args, **options):
    """Apply `primitive` to `stage`. Roll it back if lowering rejects it, so that `schedule` stays legal."""
    previous_state, stage_schedule = (schedule.graph, schedule.script()), stage.stage_schedule
    counter_key = args[1] if primitive == "tensorize" else primitive
    attempted_counts[counter_key] += 1
    try:
        result = getattr(stage, primitive)(*args, **options)
    except tx.ScheduleError:
        assert (schedule.graph, schedule.script()) == previous_state, (
            f"the rejected call {primitive}{args} modified the schedule"
        )
        has_no_dependence = stage_schedule.stage.reduction is None and not stage_schedule.stage.is_recurrence
        is_loop_transformation = primitive in LOOP_PRIMITIVES and not any(
            loop.instruction for loop in stage_schedule.loops
        )
        assert not (has_no_dependence and is_loop_transformation), (
            f"{primitive}{args} was rejected although the stage has no dependence"
        )
        return None
    try:
        schedule.explain()
        if primitive == "tensorize":
            compile_graph(schedule.graph, target.cores)
        elif target != "host" and any(
            loop.instruction for stage_schedule in schedule.graph.get_ordered_stages() for loop in stage_schedule.loops
        ):
            run_passes(LOWERING_PASSES, create_tile_program(legalize_cube_scopes(schedule.graph)))
    except tx.ScheduleError:
        schedule.graph = previous_state[0]
        schedule.steps.pop()
        return None
    accepted_counts[counter_key] += 1
    return result


def generate_schedule(rng, program, attempted_counts, accepted_counts, target="host"):
    is_automatic = rng.random() < 0.1
    schedule = tx.auto_schedule(program.outputs, target) if is_automatic else tx.Schedule(program.outputs)
    apply_primitive = partial(try_primitive, schedule, target, attempted_counts, accepted_counts)
    if target != "host" and not is_automatic:
        tensorize_matched_stages(rng, schedule, program, apply_primitive)
    schedules_every_stage = target == "host" and not is_automatic and rng.random() < 0.25
    if schedules_every_stage:
        schedule_every_stage(rng, schedule, apply_primitive)
    for _ in range(rng.randint(1, 5 if schedules_every_stage or (schedule.steps and target != "host") else 14)):
        if generated_call := generate_call(rng, schedule, is_davinci=target != "host"):
            stage, primitive, args, options = generated_call
            apply_primitive(stage, primitive, *args, **options)
    return schedule


def check_case(seed, attempted_counts=None, accepted_counts=None, is_davinci=False, is_automatic=False):
    """Return whether the schedule for `seed` was accepted. Raise if its result differs from `tx.evaluate`."""
    rng = random.Random(seed)
    program, target = (
        (DaVinciProgram(rng), tx.DaVinci(rng.choice([1, 3, 32]))) if is_davinci else (Program(rng), "host")
    )
    attempted_counts, accepted_counts = (
        Counter() if counts is None else counts for counts in (attempted_counts, accepted_counts)
    )
    if is_automatic:
        schedule = tx.auto_schedule(program.outputs, target)
    else:
        schedule = generate_schedule(rng, program, attempted_counts, accepted_counts, target)
    try:
        return build_and_check_kernel(rng, program, schedule, target)
    except Exception as error:
        error.add_note(f"seed {seed}, sizes {program.sizes}\n{tx.lower(program.outputs)}\n{schedule.script()}")
        raise


def build_and_check_kernel(rng, program, schedule, target="host"):
    try:
        kernel = tx.build(schedule, list(program.arrays), rng.choice(TARGETS) if target == "host" else target)
    except tx.ScheduleError:
        return False
    if rng.random() < 0.1:
        deserialized_schedule = tx.Schedule.from_json(program.outputs, schedule.to_json())
        if target == "host":
            assert tx.lower(deserialized_schedule) == tx.lower(schedule)
        else:
            assert tx.build(deserialized_schedule, list(program.arrays), target).listing() == kernel.listing()
    size_values = {name: value for name, value in program.sizes.items() if name in kernel.sizes}
    expected = tx.evaluate(program.outputs, program.arrays, **size_values)
    for at_end in (True, False) if target == "host" else (True,):
        output_arrays = tuple(copy_with_guard_pages(np.full_like(array, 99), at_end) for array in expected)
        kernel(
            *(copy_with_guard_pages(array, at_end) for array in program.arrays.values()),
            out=output_arrays,
            **size_values,
        )
        for actual, expected_array in zip(output_arrays, expected):
            np.testing.assert_array_equal(actual, expected_array, strict=True)
    return True
