"""Guessed tokens save steps, and change no bit."""

import pytest

from moeray.engine.speculation.ngram import NgramProposer
from tests.support.local import bits, local_server
from tests.support.tiny import random_tokens

pytestmark = pytest.mark.slow

FEW = {
    "logit_bias": {40: 30.0, 41: 29.0},
    "logprobs": 2,
    "ignore_eos": True,
}  # so that text repeats
REQUESTS = [
    FEW | {"max_tokens": 150},
    FEW | {"max_tokens": 150, "temperature": 0.7, "seed": 1, "frequency_penalty": 0.01},
    FEW | {"max_tokens": 90, "prompt_logprobs": 1, "temperature": 1, "seed": 2},
    {"regex": "(abcde){12}", "logprobs": 1, "temperature": 1, "seed": 3},
    {"regex": "(abcde){9}xyz(abcde){9}", "stop": ["yzab"], "logprobs": 1},
]


@pytest.mark.parametrize("family", ["granitemoe", "mimo_v2_flash", "deepseek_v3"])
def test_answers_keep_their_bits_in_fewer_steps_and_leave_a_sound_cache(checkpoints, family):
    prompt, results, steps = random_tokens(50), [], []
    for speculation in False, True:
        with local_server(checkpoints(family)[0], speculation=speculation, pages=5) as server:
            answers = [server.generate(token_ids=prompt, **request) for request in REQUESTS]
            steps.append(server.metric("steps_total", micro_batches="1"))
            first = server.generate(token_ids=prompt, **REQUESTS[1])
            again = server.generate(token_ids=prompt + first.token_ids, max_tokens=3, logprobs=1)
            results.append(list(map(bits, [*answers, again])))
            assert again.cached_tokens == 192
            assert server.scheduler.pages.usage == 0
    assert results[0] == results[1]
    assert steps[1] < 0.8 * steps[0]


def test_it_guesses_more_on_a_longer_match_and_less_after_a_miss():
    text, proposer = list(range(100, 200)), NgramProposer()
    assert proposer.propose(text + text[:3], 99) == []
    assert proposer.propose(text + text[:4], 99) == [104, 105]
    proposer.record(drafted=2, accepted=0)
    assert proposer.propose(text + text[:7], 99) == []
    assert proposer.propose(text + text[:16], 99) == text[16:24]
    assert proposer.propose(text + text[:40], 3) == text[40:43]
