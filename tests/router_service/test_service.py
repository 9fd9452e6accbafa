"""What one request can and cannot do to the others."""

import asyncio
import json
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from moeray import Generation, InvalidRequest, MoerayError, Overloaded, Timeout
from moeray.text.request import GenerationRequest
from router_service.service.request_log import RequestRecord
from tests.support.families import tiny_model
from tests.support.local import bits, local_server
from tests.support.tiny import oracle_logits, random_tokens, save

PLAIN = {"token_ids": random_tokens(30), "max_tokens": 20, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(folder):
    with local_server(folder, max_model_len=100) as server:
        yield server


def test_nan_in_one_request_leaves_its_neighbours_and_successors_unchanged(tmp_path):
    model = tiny_model()
    model.model.embed_tokens.weight[258] = float("nan")
    poisoned = {"token_ids": [5, 258] * 40, "max_tokens": 5}
    plain = PLAIN | {"max_tokens": 8}
    with local_server(save(model, tmp_path)) as server:
        expected = bits(server.generate(**plain))
        before, failure, after = server.generate_all([plain, poisoned, plain])
        successors = server.generate_all([plain] * 4)
    assert isinstance(failure, MoerayError)
    assert "not finite" in str(failure)
    assert [bits(answer) for answer in (before, after, *successors)] == [expected] * 6


def test_the_end_token_stops_an_answer_unless_ignored(server):
    sampled = {"text": "a", "temperature": 1e9}
    answers = server.generate_all([sampled | {"seed": seed} for seed in range(20)])
    seed, ended = next((n, a) for n, a in enumerate(answers) if a.finish_reason == "stop")
    assert ended.token_ids.index(0) == len(ended.token_ids) - 1
    assert "<eos>" not in ended.text
    ignored = server.generate(**sampled, seed=seed, ignore_eos=True)
    assert (len(ignored.token_ids), ignored.finish_reason) == (99, "length")


def test_a_stop_string_ends_the_answer_and_is_left_out(server):
    sampled = PLAIN | {"temperature": 5, "seed": 0, "max_tokens": 60}
    whole = server.generate(**sampled)
    stop = [letter for letter in whole.text if letter.isascii()][5]
    cut = server.generate(**sampled, stop=[stop])
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert cut.token_ids == whole.token_ids[: len(cut.token_ids)] != whole.token_ids


def test_max_tokens_of_zero_only_scores_the_prompt(server):
    answer = server.generate(token_ids=random_tokens(100), max_tokens=0, prompt_logprobs=0)
    assert (answer.token_ids, len(answer.prompt_logprobs)) == ([], 100)


def test_messages_go_through_the_chat_template(server):
    chat = server.generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=5)
    assert bits(chat) == bits(server.generate(text="[user]Hi[assistant]", max_tokens=5))


def test_a_huge_text_is_refused_without_tokenising_all_of_it(server):
    tokenizer = server.router.generation.input_processor.tokenizer
    assert 100 < len(tokenizer.encode("word " * 1_000_000, 100, add_special=True)) < 2000


def test_a_checkpoint_without_a_tokenizer_takes_token_ids(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    with local_server(tmp_path / "bare") as server:
        assert len(server.generate(**PLAIN).token_ids) == 20
        with pytest.raises(InvalidRequest, match="no tokenizer"):
            server.generate(text="Hello")


@pytest.fixture
def stalled(folder):
    """A server whose steps hang in an actor until the test ends."""
    entered, released = threading.Event(), threading.Event()
    with local_server(folder, expert_actors=1, max_running=2, max_waiting=1) as server:
        run = server.shards[0].run

        def slow_run(*arguments):
            entered.set()
            released.wait()
            return run(*arguments)

        server.shards[0].run = slow_run
        yield server, entered, released
        released.set()


def test_a_full_queue_is_refused_without_waiting_for_a_step(stalled):
    server, _, released = stalled

    async def overfill():
        admitted = [asyncio.create_task(server.answer(**PLAIN)) for _ in range(3)]
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="queue is full"):
            await server.answer(**PLAIN)
        released.set()
        return [*await asyncio.gather(*admitted), await server.answer(**PLAIN)]

    assert [len(answer.token_ids) for answer in asyncio.run(overfill())] == [20] * 4


def test_forward_admits_only_so_many_bytes_at_a_time(stalled):
    server, _, released = stalled
    hidden = np.zeros((250_000, 75), np.float32)

    async def overfill():
        first = asyncio.create_task(server.router.layers.forward(0, hidden))
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="hidden states"):
            await server.router.layers.forward(0, hidden)
        first.cancel()
        released.set()
        return await server.router.layers.forward(0, hidden[:5])

    assert asyncio.run(overfill()).output.shape == (5, 75)


def test_cancelling_frees_pages_without_waiting_for_the_step(stalled):
    server, entered, released = stalled
    pages = server.scheduler.pages

    async def cancel():
        task = asyncio.create_task(server.answer(**PLAIN))
        await asyncio.to_thread(entered.wait)
        assert pages.usage > 0
        task.cancel()
        await asyncio.wait([task])
        assert pages.usage == 0
        released.set()
        return await server.answer(**PLAIN)

    assert bits(asyncio.run(cancel())) == bits(server.generate(**PLAIN))


def test_a_client_that_stops_reading_loses_its_place(long_folder, monkeypatch):
    monkeypatch.setattr("router_service.service.generation.UNREAD_SECONDS", 0.2)

    async def stop_reading(server):
        unread = server.router.generation.generate(GenerationRequest(text="a", ignore_eos=True))
        await anext(unread)
        await asyncio.sleep(0.3)
        assert server.scheduler.pages.usage == 0
        await server.answer(**PLAIN)
        with pytest.raises(Timeout, match="did not read"):
            await anext(unread)

    with local_server(long_folder, max_running=1, max_waiting=0) as server:
        asyncio.run(stop_reading(server))


def test_the_models_sampling_defaults_hold_until_a_request_says_otherwise(server, folder, tmp_path):
    defaults = {"temperature": 3.0, "top_k": 9, "repetition_penalty": 1.3}
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text(json.dumps(defaults))
    with local_server(copy) as own:
        for given in {}, {"top_k": 0}, {"temperature": 0}:
            expected = server.generate(**PLAIN, **defaults | given, seed=1)
            assert bits(own.generate(**PLAIN, **given, seed=1)) == bits(expected)


def test_penalties_and_biases_follow_their_definitions(server, model):
    options = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": -0.6}
    prompt, answer = PLAIN["token_ids"], []
    with local_server(server.router.settings.model, dtype="float32") as exact:
        actual = exact.generate(**PLAIN, **options, logit_bias={9: 1.5}).token_ids
    for _ in actual:
        logits = RepetitionPenaltyLogitsProcessor(1.4)(
            torch.tensor([prompt + answer]), oracle_logits(model, prompt + answer)[-1:]
        )[0]
        counts = torch.bincount(torch.tensor(answer, dtype=int), minlength=259)
        answer.append(
            int(
                (
                    logits - 0.3 * (counts > 0) + 0.6 * counts + 1.5 * (torch.arange(259) == 9)
                ).argmax()
            )
        )
    assert actual == answer != server.generate(**PLAIN).token_ids


def test_details_that_would_fill_the_memory_are_refused(server):
    with pytest.raises(InvalidRequest, match="more than 524,288 logprobs"):
        server.generate(token_ids=random_tokens(99), n=256, prompt_logprobs=20, max_tokens=0)


@pytest.mark.parametrize(("given", "most"), [(None, 32 * 8 // 3), (10, 10)])
def test_a_stream_waits_for_only_so_much_of_anothers_prompt(folder, given, most):
    with local_server(folder, prompt_tokens_beside_streams=given, step_tokens=200) as server:
        decoder, sizes = server.engine.core.runner.decoder, []
        run = decoder.forward
        decoder.forward = lambda batch, *rest: sizes.append(batch.num_rows) or run(batch, *rest)
        stream = {"text": "a", "max_tokens": 5, "ignore_eos": True}
        server.generate_all([stream, {"text": "b" * 500, "max_tokens": 1}])
    assert sizes[:3] == [200, 1 + most, 1 + most]


def test_a_stop_token_ends_the_answer_and_its_text_is_left_out(server):
    sampled = PLAIN | {"temperature": 5, "seed": 0}
    tokens = server.generate(**sampled).token_ids
    length = tokens.index(tokens[9])
    cut = server.generate(**sampled, stop_token_ids=[tokens[9]])
    assert (cut.token_ids, cut.finish_reason) == (tokens[: length + 1], "stop")
    assert cut.text == server.generate(**sampled | {"max_tokens": length}).text
    with pytest.raises(InvalidRequest, match="out of range"):
        server.generate(**sampled, stop_token_ids=[9999])


def test_max_tokens_is_a_ceiling_and_only_the_prompt_has_to_fit(server):
    answer = server.generate(text="Hi", max_tokens=10**9, ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (98, "length")
    for length in 100, 101, 100_000:
        with pytest.raises(InvalidRequest, match="maximum context length is 100 tokens") as caught:
            server.generate(text="a" * length)
        assert caught.value.code == "context_length_exceeded"


def test_many_answers_cannot_fill_the_queue_against_single_ones(stalled):
    server, _, released = stalled

    async def overfill():
        many = asyncio.create_task(server.pieces(**PLAIN, n=3))
        single = asyncio.create_task(server.answer(**PLAIN))
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="queue is full"):
            await server.pieces(**PLAIN, n=2)
        released.set()
        return len(await many), len((await single).token_ids)

    assert asyncio.run(overfill()) == (60, 20)


def complete(server, **fields):
    return asyncio.run(
        server.router.generation.complete(GenerationRequest(**fields), RequestRecord())
    )


def test_a_whole_response_is_its_stream_joined_and_is_kept_compactly(server):
    fields = PLAIN | {"n": 32, "logprobs": 20, "temperature": 2, "seed": 1, "routed_experts": True}
    pieces = asyncio.run(server.pieces(**fields))
    tracemalloc.start()
    try:
        whole = complete(server, **fields)
        kept = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/router_service/api/*")]
        )
    finally:
        tracemalloc.stop()
    assert list(map(bits, whole)) == list(map(bits, Generation.join_each(pieces)))
    assert sum(trace.size for trace in kept.traces) < 1000 * len(pieces)


def test_a_whole_response_has_a_cap(server, monkeypatch):
    monkeypatch.setattr("router_service.service.whole_answers.MAX_WHOLE_LOGPROBS", 1000)
    for certain in True, False:
        before = server.metric("generation_tokens_total")
        with pytest.raises(InvalidRequest, match="more than 1,000 logprobs"):
            complete(server, text="a", n=4, logprobs=20, ignore_eos=certain)
        assert server.metric("generation_tokens_total") - before == (1 if certain else 48)


def test_a_client_that_reads_too_slowly_loses_its_place(server, monkeypatch):
    monkeypatch.setattr("router_service.service.generation.MAX_LOGPROBS", 20)

    async def fall_behind():
        pieces = server.router.generation.generate(GenerationRequest(**PLAIN))
        await anext(pieces)
        while len(server.scheduler):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0)
        with pytest.raises(Timeout, match="over 10 tokens unread"):
            await anext(pieces)

    asyncio.run(fall_behind())
