"""The phases of a step: who may change a sequence, and what a late mask or a failure does."""

from copy import deepcopy

import pytest
import torch

from moeray import MoerayError
from moeray.engine.sampling.sampler import Sampler
from moeray.engine.sequence import Sequence
from tests.support.local import bits, local_server
from tests.support.requests import REQUESTS
from tests.support.served import wait_until
from tests.support.tiny import random_tokens

REPEATING = {"logit_bias": {40: 30.0}, "max_tokens": 40, "token_ids": [40] * 9, "logprobs": 1}


def state(sequence):
    parts = vars(sequence).items()
    return repr(deepcopy({k: v for k, v in parts if isinstance(v, int | list) and k[0] != "_"}))


def test_executing_changes_no_sequence(folder):
    with local_server(folder, step_tokens=32, pages=4) as server:
        runner, drafts = server.engine.core.runner, []
        execute = runner.execute

        def checked(chunks):
            before = [state(chunk.sequence) for chunk in chunks]
            outputs = execute(chunks)
            assert [state(chunk.sequence) for chunk in chunks] == before
            drafts.extend(chunk.draft for chunk in chunks)
            return outputs

        runner.execute = checked
        assert all(answer.token_ids for answer in server.generate_all(REQUESTS[:4]))
        server.generate(**REPEATING)
    assert any(drafts)
    assert server.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("pages", [3, 99])
def test_late_masks_change_no_bit_even_in_a_draft_or_a_preemption(folder, pages, monkeypatch):
    def answers():
        return [*map(bits, server.generate_all(REQUESTS[:5])), bits(server.generate(**REPEATING))]

    with local_server(folder, pages=pages) as server:
        expected, luck = answers(), iter(random_tokens(10**5))
        monkeypatch.setattr(Sampler, "is_ready", lambda *_: next(luck) % 3 == 0)
        assert answers() == expected
        assert server.scheduler.pages.usage == 0


def test_a_sequence_that_waits_for_its_mask_holds_up_no_other(folder):
    class Waiting(Sampler):
        ready = False

        def is_ready(self, timeout=0.0):
            return self.ready

    outputs, sampler = [], Waiting()
    with local_server(folder) as server:
        server.engine.add(Sequence([5, 6], 3, sampler, outputs.append))
        assert len(server.generate(text="a", max_tokens=9, ignore_eos=True).token_ids) == 9
        assert outputs == []
        sampler.ready = True
        wait_until(lambda: len(outputs) == 3)


@pytest.mark.parametrize("is_fatal", [False, True])
def test_a_failed_step_fails_its_requests_and_only_cuda_ends_the_thread(folder, is_fatal):
    def fail(chunks):
        raise torch.AcceleratorError() if is_fatal else ValueError()

    with local_server(folder) as server:
        runner = server.engine.core.runner
        runner.execute = fail
        with pytest.raises(MoerayError, match="moeray failed with"):
            server.generate(text="a")
        del runner.execute
        if is_fatal:
            wait_until(lambda: not server.engine.is_running)
        else:
            assert server.generate(text="a", max_tokens=1).token_ids
