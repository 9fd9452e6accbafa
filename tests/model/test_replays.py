"""Steps that the CPU replays from their records, in the router and in the actors."""

import gc
from pathlib import Path

import pytest
import torch

from moeray.kernels.cpu.backend import CpuBackend
from moeray.kernels.replays import Replays
from tests.support.local import local_server
from tests.support.served import wait_until
from tests.support.tiny import random_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granitemoe", "mimo_v2_flash", "deepseek_v3"])
def test_most_steps_are_replayed_and_have_a_prefills_bits(checkpoints, name, monkeypatch):
    """The page tables outgrow their buffers on the way."""
    text, calls = random_tokens(270), []
    with local_server(checkpoints(name)[0], expert_actors=1) as server:
        for operation in CpuBackend.attention, CpuBackend.run_experts:
            monkeypatch.setattr(
                CpuBackend,
                operation.__name__,
                lambda *given, run=operation: calls.append(run(*given)),
            )
        (decoded,) = server.logits([text], decoded=260)
        assert 0 < len(calls) < 50  # of over a thousand
        assert torch.equal(decoded, *server.logits([text]))


def test_an_actors_replays_do_not_keep_a_closed_links_buffer(folder):
    def buffers():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("moeray-link")

    with local_server(folder, expert_actors=1) as server:
        server.generate(text="Hello", max_tokens=9, ignore_eos=True)
        before = buffers()
        server.router.routing_table.view.peers[0].idle_links.clear()
        wait_until(lambda: buffers() <= before - 2, seconds=5)


def test_only_so_many_keys_are_remembered():
    captures = []
    replays = Replays(lambda work: captures.append(work) or work, max_keys=2)
    for key in "aaabbbcaa":
        replays.run(key, key.upper)
    assert [work() for work in captures] == ["A", "B", "A"]
