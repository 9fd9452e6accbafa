import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeray.kernels.grouping import group_assignments


@given(
    tokens=st.sampled_from([1, 2, 50, 300]),
    experts=st.sampled_from([1, 8, 384]),
    actors=st.integers(1, 9),
    copies=st.floats(0, 1),
    seed=st.integers(0, 999),
)
def test_every_assignment_runs_once_on_a_holder(tokens, experts, actors, copies, seed):
    random = np.random.default_rng(seed)
    topk_ids = random.random((tokens, experts)).argsort()[:, :4].astype(np.int32)
    holds = random.random((actors, experts)) < copies
    holds[random.integers(actors, size=experts), np.arange(experts)] = True

    grouping = group_assignments(topk_ids, holds, random.uniform(0.1, 3, actors))

    work = [
        (actor, expert, token)
        for actor, groups in grouping.groups.items()
        for expert, token in zip(np.repeat(*groups.sizes.T), groups.tokens, strict=True)
    ]
    assert sorted(grouping.rows.ravel()) == list(range(topk_ids.size)) == list(range(len(work)))
    for (token, rank), row in np.ndenumerate(grouping.rows):
        assert work[row][1:] == (topk_ids[token, rank], token)
    assert all(holds[actor, expert] for actor, expert, _ in work)
    assert all(len(groups.tokens) for groups in grouping.groups.values())
    assert grouping.counts.tolist() == np.bincount(topk_ids.ravel(), minlength=experts).tolist()


@pytest.mark.parametrize(
    ("tokens", "experts", "paces", "rows"),
    [
        (1, 8, [1, 1], [4, 4]),
        (1, 8, [1, 3], [6, 2]),
        (10, 1, [1, 1], [10]),  # reading the expert twice would cost more than the rows do
        (1200, 1, [1, 1], [600, 600]),
        (1200, 1, [1, 2], [800, 400]),
    ],
)
def test_replicas_share_by_what_the_work_costs_them(tokens, experts, paces, rows):
    topk_ids = np.tile(np.arange(experts, dtype=np.int32), (tokens, 1))
    grouping = group_assignments(topk_ids, np.ones((2, 32), bool), np.array(paces, float))
    assert [len(groups.tokens) for groups in grouping.groups.values()] == rows


def test_an_expert_is_never_skipped():
    with pytest.raises(LookupError):
        group_assignments(np.array([[0, 1]], np.int32), np.array([[True, False]]), np.ones(1))
