import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from moeray.engine.sampling.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1.0, 0),
        (0.5, 5, 1.0, 0),
        (2.0, 0, 0.6, 0),
        (1.3, 9, 0.8, 0),
        (0.7, 0, 0.9999, 0),
        (2.0, 0, 0.9, 0.2),
    ],
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p, min_p):
    scores = torch.from_numpy(LOGITS)[None]
    for warp in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 40):
        scores = warp(None, scores)
    expected = (
        MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(-1)[0].numpy()
    )
    sampler, draws = Sampler(temperature, top_k, top_p, seed=1, min_p=min_p), 5000
    counts = np.bincount([sampler.choose(LOGITS) for _ in range(draws)], minlength=40)
    assert not counts[expected == 0].any()
    assert (abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected) + 1).all()


@pytest.mark.filterwarnings("error")
@given(
    temperature=st.floats(0, 1e308),
    top_k=st.integers(-1, 2**31),
    top_p=st.floats(0, 1),
    seed=st.integers(),
)
def test_any_valid_settings_give_a_repeatable_token(temperature, top_k, top_p, seed):
    first, second = (Sampler(temperature, top_k, top_p, seed).choose(LOGITS) for _ in range(2))
    assert 0 <= first == second < len(LOGITS)


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0, top_k=1), Sampler(1.0, top_p=1e-9)])
def test_ties_go_to_the_lowest_id(sampler):
    assert sampler.choose(np.array([0, 3, 3, 3], np.float32)) == 1


def test_the_best_alternative_equals_the_greedy_tokens_logprob():
    best = Sampler().score(LOGITS, int(LOGITS.argmax()), top=50)
    assert best.top[0] == (LOGITS.argmax(), best.logprob)
    assert sum(np.exp(logprob) for _, logprob in best.top) == pytest.approx(1)


@pytest.mark.parametrize("min_p", [0, 0.3])
def test_a_large_vocabulary_is_drawn_from_by_its_running_sum(min_p):
    logits = np.random.default_rng(0).standard_normal(5000, np.float32)
    logits[1000:2100] = -1e30
    weights = np.exp(logits.astype(np.float64) - logits.max())
    ends = (weights * (weights >= min_p)).cumsum()
    shares = np.random.Generator(np.random.PCG64(7).jumped(0)).random(300)
    sampler = Sampler(temperature=1, seed=7, min_p=min_p)
    assert [sampler.choose(logits) for _ in shares] == ends.searchsorted(shares * ends[-1]).tolist()
