from types import SimpleNamespace

import numpy as np
import pytest

from expert_actors.pool.capacity import Capacity
from expert_actors.pool.policy import LoadHistory, autoscale, is_worth_moving
from expert_actors.table import ActorInfo
from moeray.checkpoint.served_model import ServedModel
from moeray.model.spec import Precision
from router_service.settings import Settings

GIB = 1 << 30
SPEC = SimpleNamespace(  # 8 GiB of experts
    moe_layers=[0, 1], grid=(2, 8), experts=SimpleNamespace(count=8, size=lambda _: GIB // 2)
)


def new_capacity(budget):
    return Capacity(ServedModel(None, SPEC, Precision()), Settings(actor_memory_gib=budget).pool(0))


def actors(nodes, stores):
    return [
        ActorInfo(n, n, node, node, 1, 12 * GIB, device="cpu", store=store)
        for n, (node, store) in enumerate(zip(nodes, stores, strict=True))
    ]


@pytest.mark.parametrize(
    ("budget", "nodes", "stores", "actor", "node"),
    [
        (None, "a", "s", False, False),
        (None, "aa", "st", True, False),
        (4, "aa", "st", False, False),
        (4, "aa", "ss", True, False),
        (4, "aab", "stu", True, False),
        (4, "aabb", "sstt", True, True),
    ],
)
def test_room_to_survive(budget, nodes, stores, actor, node):
    capacity, pool = new_capacity(budget), actors(nodes, stores)
    assert (capacity.survives_actor_loss(pool), capacity.survives_node_loss(pool)) == (actor, node)


@pytest.mark.parametrize(
    ("budget", "nodes", "stores", "may_shrink"),
    [
        (None, "aa", "ss", False),
        (None, "aaa", "sss", True),
        (4, "aaa", "stu", False),
        (4, "aaaa", "stuv", True),
        (None, "aab", "sst", False),
        (None, "abb", "stt", True),
    ],
)
def test_an_idle_pool_keeps_the_room_to_survive(budget, nodes, stores, may_shrink):
    pool = actors(nodes, stores)
    assert new_capacity(budget).keeps_room(pool, pool[:-1]) == may_shrink


def test_a_shortfall_names_its_cause():
    capacity = new_capacity(4)
    assert capacity.shortfall(actors("aa", "st"), 1) is None
    assert capacity.shortfall(actors("aa", "ss"), 2) is None
    assert "need 16 GiB" in capacity.shortfall(actors("aa", "st"), 2)
    assert "needs 3 actors" in capacity.shortfall(actors("aa", "ss"), 3)


def test_a_few_tokens_say_nothing_about_the_load():
    history = LoadHistory(1, 4, now=0)
    history.tokens += [30, 0, 0, 0]
    assert np.allclose(history.loads(), 0.25)
    history.tokens *= 100
    assert np.allclose(history.loads(), [0.925, 0.025, 0.025, 0.025])


def test_speeds_and_busy_shares_follow_the_recent_past():
    history = LoadHistory(1, 4, now=0)
    history.observe({0: (500, 5.0), 1: (0, 0.0), 2: (0, 0.0)})
    history.observe({0: (600, 6.0), 1: (95, 1.0), 2: (100, 4.0)})
    history.decay(now=10)
    assert history.speeds() == {2: 0.25}
    assert history.utilizations(now=10) == [0.1, 0.1, 0.4]
    for now in range(20, 200, 10):
        history.decay(now)
        history.observe({0: (600, 6.0), 1: (95, 1.0), 2: (100, 4.0)})
    assert history.speeds() == {2: 0.25}, "an actor that was relieved is still slow"


def test_a_move_must_pay_for_itself():
    assert is_worth_moving(1.5, 1.0, max_utilization=0.5, moved_bytes=GIB)
    assert not is_worth_moving(1.04, 1.0, max_utilization=0.5, moved_bytes=1)
    assert not is_worth_moving(1.5, 1.0, max_utilization=0.01, moved_bytes=GIB)


@pytest.mark.parametrize("demand", np.linspace(0, 4, 21))
def test_autoscaling_settles_within_its_bounds(demand):
    sizes = [3]
    for _ in range(10):
        sizes.append(autoscale([min(demand / sizes[-1], 1)] * sizes[-1], fewest=2, most=6))
    assert 2 <= sizes[-1] == sizes[-2] <= 6
    assert sizes[-1] == {0: 2, 4: 6}.get(demand, sizes[-1])
