"""loads/ has Granite's routing counts for 4,096 tokens of prose, and of code."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from expert_actors.placement.cover import cover
from expert_actors.placement.measures import StoreCapacity, count_moves, has_room, imbalance
from expert_actors.placement.planner import plan_placement

PROSE, CODE = (
    np.array(json.loads((Path(__file__).parent / f"loads/granite-{name}.json").read_text()), float)
    for name in ("prose", "code")
)
STORES = st.builds(
    StoreCapacity, st.integers(0, 14), st.sampled_from([0.3, 1.0, 2.0]), st.sampled_from("abc")
)


def nothing(stores, loads):
    return np.zeros((len(stores), *loads.shape), bool)


@st.composite
def problems(draw):
    stores = draw(st.lists(STORES, min_size=1, max_size=7))
    experts, copies = draw(st.integers(1, 12)), draw(st.integers(1, 3))
    assume(has_room(stores, experts, copies))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    loads = random.lognormal(0, 2, (2, experts)) * (random.random((2, experts)) < 0.8)
    return loads, stores, random.random((len(stores), 2, experts)) < draw(st.floats(0, 1)), copies


@pytest.mark.parametrize("place", [cover, pytest.param(plan_placement, marks=pytest.mark.slow)])
@given(problem=problems())
def test_any_start_becomes_valid_and_then_stays(place, problem):
    loads, stores, _, copies = problem
    placement = place(*problem)
    assert (placement.sum(axis=0) >= copies).all()
    assert ([store.slots for store in stores] >= placement.sum(axis=2).T).all()
    assert np.array_equal(place(loads, stores, placement, copies), placement)


@given(actors=st.integers(1, 20), layers=st.integers(1, 9), experts=st.integers(1, 40))
def test_a_first_placement_gives_equal_shares(actors, layers, experts):
    stores, loads = [StoreCapacity(experts)] * actors, np.zeros((layers, experts))
    placement = cover(loads, stores, nothing(stores, loads), 1)
    assert (placement.sum(axis=0) == 1).all()
    assert np.ptp(placement.sum(axis=2)) <= 1


def test_a_repair_loads_only_what_was_lost():
    stores = [StoreCapacity(16)] * 4
    before = cover(CODE, stores, nothing(stores, CODE), 1)
    assert count_moves(before[1:], cover(CODE, stores[1:], before[1:], 1)) == before[0].sum()


def test_copies_move_apart_onto_different_nodes():
    stores = [StoreCapacity(16, node=node) for node in "aabb"]
    crowded = nothing(stores, CODE[:3])
    crowded[:2, :, :16] = crowded[2:, :, 16:] = True
    placement = plan_placement(CODE[:3], stores, crowded, copies=2)
    assert placement[:2].any(axis=0).all()
    assert placement[2:].any(axis=0).all()


def test_a_slow_store_gets_less():
    stores, loads = [StoreCapacity(32, speed=1), StoreCapacity(32, speed=3)], np.ones((1, 32))
    halves = np.array([[np.arange(32) < 16], [np.arange(32) >= 16]])
    assert imbalance(loads, stores, halves) == pytest.approx(2)
    assert imbalance(loads, stores, plan_placement(loads, stores, halves)) == pytest.approx(
        1, abs=0.01
    )


# DeepSeek's EPLB on the same loads: its imbalance for each, and the slots that it reloads between.
@pytest.mark.parametrize(
    ("actors", "slots", "on_prose", "on_code", "reloaded"),
    [(4, 9, 1.008, 1.005, 0.72), (8, 5, 1.031, 1.031, 0.82), (16, 3, 1.068, 1.106, 0.89)],
)
@pytest.mark.slow
@pytest.mark.parametrize("backwards", [False, True])
def test_balance_of_eplb_with_a_third_of_its_reloads(
    actors, slots, on_prose, on_code, reloaded, backwards
):
    stores, stages = [StoreCapacity(slots)] * actors, [(PROSE, on_prose), (CODE, on_code)]
    placements = [nothing(stores, PROSE)]
    for loads, eplb in reversed(stages) if backwards else stages:
        placements.append(plan_placement(loads, stores, placements[-1]))
        assert imbalance(loads, stores, placements[-1]) <= max(eplb, 1.01)
    assert count_moves(*placements[1:]) <= reloaded / 3 * actors * slots * len(PROSE)


def test_256_experts_on_32_actors_follow_a_new_load():
    stores, random = [StoreCapacity(9)] * 32, np.random.default_rng(0)
    old, new = random.lognormal(0, 1, (2, 3, 256))
    before = plan_placement(old, stores, nothing(stores, old))
    after = plan_placement(new, stores, before)
    assert imbalance(new, stores, after) < 1.05 < 2 < imbalance(new, stores, before)
    assert count_moves(before, after) < before.sum() / 3
