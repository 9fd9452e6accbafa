import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeray.checkpoint.config import read_spec
from moeray.engine.cache.pages import PageAllocator
from moeray.engine.cache.sizing import size_cache
from moeray.engine.chunk import ChunkOutput
from moeray.engine.core import EngineCore
from moeray.engine.sampling.sampler import Sampler
from moeray.engine.scheduler import Scheduler
from moeray.engine.sequence import Sequence
from moeray.errors import StartupError
from moeray.settings import EngineSettings
from tests.support.specs import published_spec


def sequence(prompt, max_tokens, fork=0, request=None):
    """Those of one `fork` have the same tokens, and others only the first 70."""
    tokens = ([1] * 70 + [fork] * prompt)[:prompt]
    return Sequence(tokens, max_tokens, Sampler(), ignore, request_id=request or object())


class Ones:
    """A model runner with no model, whose every token is 1."""

    def execute(self, chunks):
        self.chunks = chunks
        return [ChunkOutput([(1, None)] if chunk.sampled_positions else []) for chunk in chunks]


def step(scheduler):
    core = EngineCore(scheduler, Ones())
    core.step()
    return core.runner.chunks


def ignore(output):
    pass


def sized(spec, budget, max_model_len, max_running, step_tokens):
    settings = EngineSettings(
        max_model_len=max_model_len, max_running=max_running, step_tokens=step_tokens
    )
    return size_cache(spec, 2, budget, settings)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    shapes=st.lists(
        st.tuples(st.integers(1, 200), st.integers(0, 120), st.integers(1, 2), st.integers(0, 2)),
        min_size=1,
        max_size=12,
    ),
    pages=st.integers(5, 14),
    step_tokens=st.sampled_from([5, 64, 150]),
    max_running=st.integers(1, 8),
    window=st.sampled_from([1, 64, 100]),
    beside=st.sampled_from([1, 40, None]),
    kept=st.sampled_from([0, 2, 99]),
)
def test_every_request_finishes_and_sees_only_pages_with_its_own_tokens(
    shapes, pages, step_tokens, max_running, window, beside, kept
):
    scheduler = Scheduler(
        PageAllocator({None: pages, window: pages}, kept),
        step_tokens,
        max_running,
        beside_streams=beside,
    )
    sequences = [sequence(*shape) for shape in shapes]
    for each in sequences:
        scheduler.add(each)
    writers = {}  # for each page of each group, the tokens up to the last that was written to it
    while len(scheduler):
        chunks = step(scheduler)
        assert 0 < len(chunks) <= max_running
        assert sum(chunk.end - chunk.start for chunk in chunks) <= step_tokens
        for chunk in chunks:
            for group, table in chunk.page_tables.items():
                for place in range(chunk.start // 64, -(-chunk.end // 64)):
                    writers[group, table[place]] = chunk.sequence.token_ids[
                        : min(chunk.end, 64 * place + 64)
                    ]
        for chunk in chunks:
            for group, table in chunk.page_tables.items():
                oldest = max(0, chunk.start + 1 - group) if group else 0
                for place in range(oldest // 64, -(-chunk.end // 64)):
                    assert (
                        writers[group, table[place]]
                        == chunk.sequence.token_ids[: min(chunk.end, 64 * place + 64)]
                    )
    assert [len(each.token_ids) for each in sequences] == [sum(shape[:2]) for shape in shapes]
    assert scheduler.pages.usage == 0


def test_decoding_goes_on_while_a_long_prompt_is_read():
    scheduler = Scheduler(PageAllocator({None: 20}), step_tokens=100, max_running=4)
    scheduler.add(sequence(10, 50))
    step(scheduler)
    scheduler.add(sequence(250, 50))
    sizes = [[chunk.end - chunk.start for chunk in step(scheduler)] for _ in range(4)]
    assert sizes == [[1, 99], [1, 99], [1, 52], [1, 1]]


def test_the_newest_request_is_the_one_preempted():
    scheduler = Scheduler(PageAllocator({None: 2}), step_tokens=200, max_running=4)
    old, new = sequence(64, 5), sequence(10, 5)
    scheduler.add(old)
    scheduler.add(new)
    step(scheduler)
    assert [chunk.sequence for chunk in step(scheduler)] == [old]
    assert (list(scheduler.waiting), new.num_computed_tokens) == ([new], 0)


def test_pages_behind_the_window_are_freed():
    scheduler = Scheduler(PageAllocator({64: 3}), step_tokens=64, max_running=1)
    long = sequence(1000, 1)
    scheduler.add(long)
    for _ in range(16):
        step(scheduler)
    assert long.finish_reason() == "length"


def test_the_context_is_as_long_as_the_cache_allows(folder):
    spec, page = read_spec(folder), 2 * 2 * 24 * 64 * 2
    assert sized(spec, 3 * page + 9, None, 4, 64).positions == 192
    assert sized(spec, 1 << 30, 100, 4, 64).pages == {None: 8}
    with pytest.raises(StartupError, match=r"Too little memory.* 256 tokens"):
        sized(spec, 3 * page, 200, 4, 64)
    with pytest.raises(StartupError, match="has 1,024 positions"):
        sized(spec, 1 << 30, 2000, 4, 64)


def test_windows_leave_mimo_a_long_context_in_a_small_cache():
    mimo = published_spec("mimo_v2_flash")
    cache = sized(mimo, 1 << 30, 32768, 64, 512)
    assert (cache.positions, cache.pages[129]) == (32768, 24)
    assert sized(mimo, 1 << 30, None, 64, 512).positions > 20_000
    assert (
        sized(published_spec("mixtral", sliding_window=4096), 1 << 30, None, 64, 512).positions
        == 32768
    )


def test_a_reused_window_leaves_room_to_go_on():
    scheduler = Scheduler(PageAllocator({None: 100, 256: 7}, 100), step_tokens=64, max_running=1)
    for each in sequence(321, 1), (longer := sequence(721, 1)):
        scheduler.add(each)
        while len(scheduler):
            assert step(scheduler)
    assert longer.num_cached_tokens == 320


def test_a_long_prompt_goes_in_short_steps_while_a_stream_waits():
    scheduler = Scheduler(PageAllocator({None: 99}), 100, 8, beside_streams=30)
    scheduler.add(sequence(5, 3))
    step(scheduler)
    scheduler.add(sequence(200, 1))
    rows = [[chunk.num_rows for chunk in step(scheduler)] for _ in range(4)]
    assert rows == [[1, 30], [1, 30], [100], [40]]


def steps_to_first_token(scheduler, newcomer):
    scheduler.add(newcomer)
    steps = 0
    while len(newcomer.token_ids) == newcomer.num_prompt_tokens:
        step(scheduler)
        steps += 1
    return steps


@pytest.mark.parametrize("kept", [0, 999])
@pytest.mark.parametrize(
    ("prompt", "count", "request_id"),
    [(8192, 1, None), (8192, 20, None), (8192, 256, "one"), (70, 256, "one"), (5, 256, "one")],
)
@pytest.mark.parametrize("head_start", [0, 1, 30])
@pytest.mark.parametrize("pages", [150, 5000])
def test_a_short_request_starts_at_once(prompt, count, request_id, head_start, pages, kept):
    scheduler = Scheduler(PageAllocator({None: pages}, kept), 512, 64, beside_streams=128)
    for number in range(count):
        scheduler.add(sequence(prompt, 999, 2 if request_id else 2 + number, request_id))
    for _ in range(head_start):
        step(scheduler)
    assert steps_to_first_token(scheduler, Sequence([0] * 80, 9, Sampler(), ignore)) == 1


@pytest.mark.parametrize("pages", [35, 999])
def test_endless_short_requests_do_not_keep_a_long_prompt_from_its_turn(pages):
    scheduler = Scheduler(PageAllocator({None: pages}), 100, 64)
    for _ in range(8):
        scheduler.add(sequence(10, 5))
    scheduler.add(long := sequence(2100, 1))
    for _ in range(120):
        scheduler.add(sequence(100, 1))
        step(scheduler)
    assert long.finish_reason() == "length"


def test_requests_share_the_places_evenly():
    preemptions = []
    scheduler = Scheduler(PageAllocator({None: 999}), 512, 12, lambda: preemptions.append(1))
    for request_id, count in ("a", 64), ("b", 64), ("c", 2):
        for _ in range(count):
            scheduler.add(sequence(5, 99, request=request_id))
        step(scheduler)
    assert sorted(each.request_id for each in scheduler.running) == [*"aaaaabbbbbcc"]
    assert not preemptions, "The metric is for a cache that is too small."


def test_prompts_with_a_long_prefix_in_common_read_it_once():
    scheduler = Scheduler(PageAllocator({None: 999}, 999), 512, 64)
    for number in range(10):
        scheduler.add(Sequence([1] * 4096 + [number] * (50 - number), 1, Sampler(), ignore))
    rows = 0
    while len(scheduler):
        rows += sum(chunk.num_rows for chunk in step(scheduler))
    assert rows == 4096 + sum(range(41, 51))


def test_a_tight_window_makes_chunks_smaller_and_preempts_nothing():
    preemptions = []
    pages = PageAllocator({None: 999, 128: 12})
    scheduler = Scheduler(pages, 512, 64, lambda: preemptions.append(1))
    for shape in (200, 500), (200, 500), (3000, 5), (3000, 5), (3000, 5):
        scheduler.add(sequence(*shape))
    steps = 0
    while len(scheduler):
        steps += bool(step(scheduler))
    assert preemptions == []
    assert steps < 510


def test_a_prompt_that_waits_for_pages_keeps_out_no_short_one_and_gets_its_turn():
    scheduler = Scheduler(PageAllocator({None: 130}), 512, 64)
    for each in sequence(200, 9), (long := sequence(8150, 1)), (passing := sequence(200, 3000)):
        scheduler.add(each)
    for _ in range(40):
        assert steps_to_first_token(scheduler, Sequence([0] * 5, 1, Sampler(), ignore)) == 1
    assert long.finish_reason() == "length"
    assert passing.is_decoding


def test_nothing_is_preempted_for_a_prompt_that_would_not_fit_anyway():
    scheduler = Scheduler(PageAllocator({None: 100}), 512, 64)
    for _ in range(8):
        scheduler.add(sequence(5, 20, request="many"))
    step(scheduler)
    scheduler.add(sequence(6390, 1))
    assert len(step(scheduler)) == 8
