"""`LLM`, against a router with its shards. tests/served and tests/granite have real servers."""

import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

from moeray import LLM, Client, Generation, InvalidRequest, StartupError, Unavailable
from tests.support.families import FAMILIES
from tests.support.layers import random_layer
from tests.support.local import bits, local_server
from tests.support.published import QUANTISED
from tests.support.requests import REQUESTS
from tests.support.served import is_alive, wait_until
from tests.support.tiny import oracle_logits, random_tokens

ENDLESS = {"ignore_eos": True, "max_tokens": 100_000}
SAMPLED = {"max_tokens": 12, "temperature": 1.5, "seed": 3, "logprobs": 1}


@pytest.fixture(scope="module")
def llm(long_folder):
    with LLM(long_folder, max_running=4, kv_cache_gib=0.1) as llm:
        yield llm


def ask(llm, request):
    options = dict(request)
    return llm.generate(options.pop("token_ids"), **options)


def is_idle(llm):
    scheduler = llm._engine.core.scheduler
    return len(scheduler) == 0 and scheduler.pages.usage == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, *QUANTISED, "int8"])
def test_it_has_a_routers_bits(checkpoints, name):
    folder, _ = checkpoints("granitemoe" if name == "int8" else name)
    settings = {"quantize": "int8"} if name == "int8" else {}
    requests = [request | {"top_p": 0.75} for request in REQUESTS[:3]]  # exact in the proto
    with local_server(folder, expert_actors=3, **settings) as server:
        expected = list(map(bits, server.generate_all(requests)))
    with LLM(folder, step_tokens=16, **settings) as llm:
        assert [bits(ask(llm, request)) for request in requests] == expected


@pytest.mark.triton
def test_it_runs_on_a_gpu(model, folder):
    prompt = random_tokens(6)
    with LLM(folder, device="gpu", dtype="float32", max_model_len=64, max_running=1) as llm:
        assert llm._engine.core.runner.decoder.backend.name.startswith("triton")
        answer = llm.generate(prompt, max_tokens=2, logprobs=0, ignore_eos=True)
    expected = oracle_logits(model, prompt + answer.token_ids)[5:7].log_softmax(-1).amax(-1)
    assert_close(
        torch.tensor([each.logprob for each in answer.logprobs]), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["generate", "generate_many", "stream", "tokenize", "detokenize"])
def test_it_has_the_clients_methods(name):
    ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (LLM, Client))
    shared = [each for each in ours.parameters.values() if each.name != "use_tqdm"]
    assert ours.replace(parameters=shared) == theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"n": 3}, {"n": 5, "stop": ["a", "e"]}, {"regex": "[ab]{5}"}]
)
def test_a_batch_of_any_size_gives_each_prompt_its_own_answers_in_order(llm, options):
    prompts = [f"prompt {number}" * (1 + number % 3) for number in range(60)]
    answers = llm.generate_many(prompts, **SAMPLED, **options)
    n = options.get("n", 1)
    assert [answer.index for answer in answers] == list(range(60 * n))
    for number in 0, 17, 59:
        alone = llm.generate_many([prompts[number]], **SAMPLED, **options)
        assert list(map(bits, answers[number * n :][:n])) == list(map(bits, alone))
    assert is_idle(llm)


def test_a_stream_adds_up_to_the_answer_and_closing_it_cancels(llm):
    chat = [{"role": "user", "content": "héllo"}]
    whole = Generation.join(list(llm.stream(chat, **SAMPLED)))
    assert bits(whole) == bits(llm.generate(llm.tokenize(chat), **SAMPLED))
    assert llm.detokenize(llm.tokenize(chat)) == "[user]héllo[assistant]"
    stream = llm.stream("a", **ENDLESS)
    next(stream)
    stream.close()
    assert is_idle(llm)


def test_a_stream_may_be_collected_in_the_middle_of_the_scheduler(llm, monkeypatch):
    streams = [llm.stream("a", **ENDLESS)]
    next(streams[0])
    pages = llm._engine.core.scheduler.pages
    advance = pages.advance
    monkeypatch.setattr(pages, "advance", lambda *given: streams.clear() or advance(*given))
    wait_until(lambda: is_idle(llm))
    assert llm.generate("a", max_tokens=1).token_ids


def test_a_batch_keeps_only_the_sequences_that_run_or_are_next(llm, monkeypatch):
    """One answer in each four is long."""
    alive, counts, add = weakref.WeakSet(), [], llm._engine.add

    def counting_add(*sequences):
        sequences[0].max_tokens = 100
        alive.update(sequences)
        counts.append(len(alive))
        add(*sequences)

    monkeypatch.setattr(llm._engine, "add", counting_add)
    llm.generate_many(["a"] * 40, max_tokens=1, ignore_eos=True, use_tqdm=False)
    assert max(counts) <= 3 * 4  # running, waiting, and those of the step in hand


def test_threads_share_it(llm):
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda request: bits(ask(llm, request)), REQUESTS[:8]))
    assert together == [bits(ask(llm, request)) for request in REQUESTS[:8]]


def test_only_a_batch_shows_progress(llm, capsys):
    llm.generate("a", max_tokens=1)
    llm.generate_many(["a", "b"], max_tokens=1, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate_many(["a", "b", "c"], max_tokens=1, n=2)
    printed = capsys.readouterr()
    assert (printed.out, "6/6" in printed.err) == ("", True)


def test_a_bad_prompt_is_named_before_any_other_runs(llm):
    with pytest.raises(InvalidRequest, match=r"^prompts\[2\]: Token id 9999 is out of range"):
        llm.generate_many(["a", "b", [9999]], **ENDLESS)
    for prompts, options, message in [
        ("text", {}, "must be a list"),
        ([], {}, "must be a list"),
        (["a"], {"temperature": -1}, "^temperature"),
        (["a"], {"max_new_tokens": 1}, "max_new_tokens"),
        ([5, "a"], {}, r"^prompts\[0\]"),
        (["a", "b"], {"logit_bias": {9999: 1}}, "^Token id"),
        ([{"role": "user", "content": "Hi"}], {}, "a list of chats"),
        (["a"], {"regex": "("}, "format"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            llm.generate_many(prompts, **options)
    assert is_idle(llm)


def test_an_interrupt_cancels_the_batch_and_leaves_it_usable(llm):
    def interrupt():
        wait_until(lambda: not is_idle(llm))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    expected = bits(llm.generate("a", **SAMPLED))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate_many(["a"] * 20, **ENDLESS)
    signal.signal(signal.SIGINT, previous)
    assert is_idle(llm)
    assert bits(llm.generate("a", **SAMPLED)) == expected


def test_settings_are_checked_and_named_as_in_python(folder, tmp_path, monkeypatch):
    random_layer("relu").save(tmp_path)
    for model, settings, message in [
        (folder, {"expert_actors": 2}, "no setting 'expert_actors'. It has .*quantize"),
        (folder, {"quantize": "int4"}, "quantize: .*'int8'"),
        (folder, {"max_model_len": 10**6}, "^max_model_len is 1,000,000"),
        (folder, {"kv_cache_gib": 10**5}, "Too little memory"),
        (tmp_path, {}, "single layer"),
    ]:
        with pytest.raises(StartupError, match=message):
            LLM(model, **settings)
    monkeypatch.setenv("MOERAY_QUANTIZE", "int8")
    with LLM(folder) as llm:
        assert llm.settings.quantize is None


def held_by_this_process():
    """Its stores of experts, its open files of moeray's, its engine threads and its children."""
    gc.collect()
    files = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
    return (
        Path("/proc/self/maps").read_text().count("moeray-experts"),
        sum("moeray-" in name or name.endswith(".safetensors") for name in files),
        sum(thread.name == "engine" for thread in threading.enumerate()),
        {child for child in psutil.Process().children(recursive=True) if is_alive(child)},
    )


@pytest.mark.slow
@pytest.mark.parametrize("how", ["close", "del"])
def test_it_gives_everything_back(long_folder, how):
    before = held_by_this_process()
    llm = LLM(long_folder, kv_cache_gib=0.1)
    llm.generate("a", regex="b+", max_tokens=2)
    assert held_by_this_process() > before
    if how == "del":
        del llm
    else:
        stream = llm.stream("a", **ENDLESS)
        next(stream)
        with pytest.raises(InvalidRequest) as kept_as_in_a_notebook:  # noqa: F841
            llm.generate_many(["a", [9999]])
        llm.close()
        llm.close()
        for use in (lambda: list(stream)), (lambda: llm.generate("a")):
            with pytest.raises(Unavailable, match="closed"):
                use()

    def has_no_more_than_before():
        *counts, children = held_by_this_process()
        return all(map(int.__le__, counts, before)) and children <= before[-1]

    wait_until(has_no_more_than_before)


NOTEBOOK = """
import asyncio, os, sys, torch
torch.set_default_dtype(torch.bfloat16)
torch.set_default_device("meta")
torch.set_flush_denormal(True)
torch.set_num_threads(3)
torch.ones(999, 999, device="cpu").sum()
state = lambda: (dict(os.environ), torch.get_num_threads(), os.nice(0), os.sched_getscheduler(0))
before = state()

async def cell():  # a notebook runs its cells on an event loop
    from moeray import LLM
    settings = dict(zip(["model", "quantize"], sys.argv[1:]))
    with torch.inference_mode(), torch.autocast("cpu"), LLM(**settings) as llm:
        return llm.generate([5, 6, 7], max_tokens=9, logprobs=2, regex=".*").logprobs

print(asyncio.run(cell()))
assert state() == before
assert not [name for name in sys.modules if name.split(".")[0] in ("ray", "router_service")]
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "fp8_deepseek", "mxfp4_gpt_oss"])
def test_in_a_notebook_it_loads_no_ray_changes_nothing_and_keeps_its_bits(checkpoints, name):
    folder, _ = checkpoints("granitemoe" if name == "int8" else name)
    quantize = [name] if name == "int8" else []
    with LLM(folder, quantize=name if quantize else None) as llm:
        expected = llm.generate([5, 6, 7], max_tokens=9, logprobs=2, regex=".*").logprobs
    environment = {k: v for k, v in os.environ.items() if "OMP_" not in k}
    result = subprocess.run(
        [sys.executable, "-c", NOTEBOOK, folder, *quantize],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.stderr == ""
    assert result.stdout.strip() == str(expected)
