import random
from collections import Counter

import pytest

import texpr as tx
from tests.fuzzing.programs import Program
from tests.fuzzing.run import build_and_check_kernel, check_case
from tests.support import select_random_cases


@pytest.mark.parametrize("first_seed", select_random_cases(range(0, 600, 100)))
def test_random_schedules_are_rejected_or_match_interpreter(first_seed):
    attempted_counts, accepted_counts = Counter(), Counter()
    assert (
        sum(check_case(seed, attempted_counts, accepted_counts) for seed in range(first_seed, first_seed + 100)) >= 90
    )
    assert accepted_counts.total() >= 0.8 * attempted_counts.total()


@pytest.mark.parametrize("first_seed", select_random_cases(range(0, 300, 100)))
def test_automatic_schedules_match_interpreter(first_seed):
    for rng in map(random.Random, range(first_seed, first_seed + 100)):
        program = Program(rng)
        assert build_and_check_kernel(rng, program, tx.auto_schedule(program.outputs))


@pytest.mark.parametrize("first_seed", select_random_cases(range(0, 200, 100)))
def test_random_davinci_schedules_are_rejected_or_match_interpreter(first_seed):
    attempted_counts, accepted_counts = Counter(), Counter()
    assert (
        sum(
            check_case(seed, attempted_counts, accepted_counts, is_davinci=True)
            for seed in range(first_seed, first_seed + 100)
        )
        >= 90
    )
    assert accepted_counts["mad"] and accepted_counts["atomic_add"]


def test_automatic_davinci_schedules_match_interpreter():
    assert all(check_case(seed, is_davinci=True, is_automatic=True) for seed in range(30))


@pytest.mark.parametrize(("seed", "is_davinci"), [(501_119, False), (600_290, True)])
def test_empty_reduction_does_not_read_its_unallocated_producer(seed, is_davinci):
    assert check_case(seed, is_davinci=is_davinci)
