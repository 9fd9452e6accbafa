"""A request's answer is the same however it is computed. tests/served repeats this through Ray."""

import pytest

from tests.support.local import bits, local_server
from tests.support.requests import REQUESTS


@pytest.fixture(scope="module", params=["portable", "dot"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def alone(folder, backend):
    with local_server(folder, backend, threads=1, expert_actors=1) as server:
        return [bits(server.generate(**request)) for request in REQUESTS]


@pytest.mark.parametrize(
    ("actors", "step_tokens"), [(1, 512), (2, 64), (3, 17), (5, 100), (9, 512)]
)
def test_among_15_others_on_any_number_of_actors(folder, backend, alone, actors, step_tokens):
    with local_server(folder, backend, expert_actors=actors, step_tokens=step_tokens) as server:
        assert [bits(answer) for answer in server.generate_all(REQUESTS)] == alone
        tokens = sum(len(r["token_ids"]) + r["max_tokens"] - 1 for r in REQUESTS)
        assert server.router.pool_metrics.expert_tokens.sum() == tokens * 3 * 2


def test_after_preemption(folder, backend, alone):
    with local_server(folder, backend, pages=6, step_tokens=48) as server:
        assert [bits(answer) for answer in server.generate_all(REQUESTS)] == alone
        assert server.metric("num_preemptions_total") > 0
        assert server.scheduler.pages.usage == 0
