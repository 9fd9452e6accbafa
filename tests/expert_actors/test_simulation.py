"""Random sequences of faults and commands, through the real supervisor in virtual time.

A failure prints its seed, its events and the supervisor's log. To run one seed alone:

    python -c "from tests.support.simulation.sequences import *; run_sequence(123)"
"""

from collections import Counter

import pytest

from tests.support.simulation.sequences import EVENT_WEIGHTS, run_sequence


def run_sequences(seeds, real_planner=False):
    """Each sequence checks the invariants itself. Returns the events that came during moves."""
    return sum((run_sequence(seed, real_planner).events_in_moves for seed in seeds), Counter())


@pytest.mark.slow
def test_no_expert_is_freed_in_use_and_the_pool_becomes_whole_again():
    in_moves = run_sequences(range(1000))
    assert all(in_moves[event] >= 50 for event in EVENT_WEIGHTS), in_moves


@pytest.mark.slow
def test_the_same_holds_with_the_real_planner():
    assert run_sequences(range(20), real_planner=True)


def test_no_actor_retires_while_those_that_stay_are_too_busy_to_hold_its_experts():
    assert run_sequence(7991).events["hang_load"]


@pytest.mark.extra
@pytest.mark.parametrize("first", range(1000, 21_000, 5000))
def test_the_same_holds_for_many_more_seeds(first):
    assert run_sequences(range(first, first + 5000))


@pytest.mark.parametrize("seed", range(10))
def test_a_seed_gives_the_same_history_again(seed):
    assert run_sequence(seed).pool.history == run_sequence(seed).pool.history
