"""A repeated prefix is not run again, and that changes no bit."""

import pytest

from tests.support.local import bits, local_server
from tests.support.served import wait_until
from tests.support.tiny import random_tokens

pytestmark = pytest.mark.slow

TEXT = random_tokens(300)
OPTIONS = {"max_tokens": 8, "logprobs": 2, "ignore_eos": True}


def rows_run(server):
    return server.router.pool_metrics.expert_tokens[0].sum() // 3


@pytest.mark.parametrize("family", ["granitemoe", "mimo_v2_flash", "mixtral", "deepseek_v3"])
def test_it_skips_the_prefix_and_keeps_the_bits(checkpoints, family):
    prompts = [TEXT, TEXT, TEXT[:256], TEXT[:150] + random_tokens(99, 1), [7, *TEXT[1:]]]
    with local_server(checkpoints(family)[0], prefix_cache=False) as server:
        cold = [server.generate(token_ids=prompt, **OPTIONS) for prompt in prompts]
    with local_server(checkpoints(family)[0], step_tokens=100) as server:
        warm = [server.generate(token_ids=prompt, **OPTIONS) for prompt in prompts]
        assert server.scheduler.pages.usage == 0
    assert list(map(bits, warm)) == list(map(bits, cold))
    assert [answer.cached_tokens for answer in cold] == [0] * 5
    assert [answer.cached_tokens for answer in warm] == [0, 256, 192, 128, 0]
    assert rows_run(server) == sum(len(prompt) + 7 for prompt in prompts) - 576
    assert server.metric("prefix_cache_hits_total") == 576


def test_salts_and_requests_for_details_do_not_read_it(folder):
    with local_server(folder) as server:

        def cached(**options):
            return server.generate(token_ids=TEXT, max_tokens=1, **options).cached_tokens

        assert [cached(cache_salt=salt) for salt in ("a", "b", "", "a", "")] == [0, 0, 0, 256, 256]
        assert [cached(prompt_logprobs=0), cached(routed_experts=True)] == [0, 0]


def test_the_next_turn_reuses_the_answer_too(folder):
    with local_server(folder) as server:
        answer = server.generate(token_ids=TEXT[:10], max_tokens=130, ignore_eos=True)
        assert (
            server.generate(token_ids=TEXT[:10] + answer.token_ids, **OPTIONS).cached_tokens == 128
        )


def test_answers_to_one_prompt_read_it_once(folder):
    with local_server(folder) as server:
        answers = server.generate_many(token_ids=TEXT[:130], n=4, temperature=2, seed=1, **OPTIONS)
        assert rows_run(server) == 130 + 3 * 2 + 4 * 7
        assert bits(
            server.generate(token_ids=TEXT[:130], temperature=2, seed=1, **OPTIONS)
        ) == bits(answers[0])
    assert len({tuple(answer.token_ids) for answer in answers}) == 4


def test_it_keeps_no_more_than_it_may_and_loses_the_oldest(folder):
    with local_server(folder, prefix_cache_gib=3.5 * 2 * 2 * 24 * 64 * 2 / 2**30) as server:
        prompts = [random_tokens(65, seed) for seed in (1, 2, 3, 1, 4, 1, 2)]
        cached = [
            server.generate(token_ids=prompt, max_tokens=1).cached_tokens for prompt in prompts
        ]
    assert cached == [0, 0, 0, 64, 0, 64, 0]


def test_an_idle_server_gives_back_its_blank_pages_and_keeps_the_others(folder, monkeypatch):
    monkeypatch.setattr("moeray.engine.device_thread.IDLE_SECONDS", 0.01)
    with local_server(folder) as server:
        keys = server.engine.core.runner.decoder.layers[0].kv_cache.keys
        first = server.generate(token_ids=TEXT, **OPTIONS)
        server.generate_many(token_ids=[5], n=9, **OPTIONS)
        wait_until(lambda: not keys[5:].any())
        again = server.generate(token_ids=TEXT, **OPTIONS)
    assert (bits(again), again.cached_tokens) == (bits(first), 256)
