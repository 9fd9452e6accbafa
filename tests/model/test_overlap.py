"""Micro-batches: when they are used, and that they change no bit, even in a failover."""

import pytest

from moeray.engine.overlap import Overlap
from tests.support.local import bits, crash, local_server, sabotage
from tests.support.requests import REQUESTS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning"),
]

STREAMS = [request | {"max_tokens": 9} for request in REQUESTS]


def choices(costs, rows=32, steps=200, **options):
    """`costs(step)` has the seconds that each count of micro-batches takes."""
    now, chosen = [0.0], []
    overlap = Overlap(None, clock=lambda: now[0], **options)
    for step in range(steps):
        with overlap.micro_batches(rows) as count:
            now[0] += costs(step)[count]
        chosen.append(count)
    return chosen


@pytest.mark.parametrize(
    ("costs", "best"),
    [
        ({1: 9, 2: 6, 4: 7}, 2),
        ({1: 9, 2: 7, 4: 6}, 4),
        ({1: 9, 2: 11, 4: 15}, 1),
        ({1: 9, 2: 8.9, 4: 8.9}, 1),
    ],
)
def test_it_settles_on_what_clearly_pays(costs, best):
    assert choices(lambda _: costs).count(best) >= 185


def test_it_follows_a_change_and_not_a_hiccup():
    near, far = {1: 5, 2: 6, 4: 8}, {1: 5, 2: 3, 4: 4}
    assert choices(lambda step: near if step < 50 else far, steps=400)[-100:].count(2) > 95
    assert choices(lambda step: {1: 500} if step == 50 else near)[51:60] == [1] * 9


def test_it_never_tries_where_it_cannot_pay():
    assert set(choices(lambda _: {1: 1}, could_pay=lambda: False)) == {1}
    assert set(choices(lambda _: {1: 1}, rows=7)) == {1}


@pytest.mark.parametrize("name", ["granitemoe", "mimo_v2_flash", "deepseek_v3"])
def test_the_bits_are_the_same_and_a_crash_is_held_against_the_actor_once(checkpoints, name):
    folder, _ = checkpoints(name)
    with local_server(folder) as server:
        expected = list(map(bits, server.generate_all(STREAMS)))
    with local_server(folder, micro_batches=3, step_tokens=100, expert_replicas=2) as server:
        assert list(map(bits, server.generate_all(STREAMS))) == expected
        sabotage(server, 0, crash, hop=4)
        assert list(map(bits, server.generate_all(STREAMS))) == expected
        assert [peer.failures for peer in server.router.routing_table.view.peers] == [1, 0]
        assert server.metric("steps_total", micro_batches="3")
