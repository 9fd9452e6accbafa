"""Decode steps replayed as graphs. Without a GPU, a recording of the calls stands in for one."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moeray.kernels.replays import Replays
from moeray.kernels.triton.backend import Target, TritonBackend
from moeray.kernels.triton.graphs import capture
from moeray.kernels.triton.interpreter import INTERPRETED, launch
from tests.support.backends import BACKENDS
from tests.support.local import local_server

pytestmark = pytest.mark.triton


class Recorder(TorchDispatchMode):
    """As in a CUDA graph, arguments are frozen, nothing runs, and only views may be made."""

    calls = None

    def launch(self, *arguments, **constants):
        call = partial(launch, *arguments, **constants)
        call() if self.calls is None else self.calls.append(call)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.is_view:
            return operation(*args, **kwargs or {})
        assert operation == torch.ops.aten.copy_.default
        self.calls.append(partial(operation, *args))
        return args[0]

    def capture(self, work):
        self.calls = calls = []
        with self:
            work()
        self.calls = None
        return lambda: [call() for call in calls]


def test_replayed_steps_have_the_same_bits(checkpoints, monkeypatch):
    recorder, replays = Recorder(), []

    def counted(work):
        replay = (recorder.capture if INTERPRETED else capture)(work)
        return lambda: replays.append(replay())

    target = replace(Target.present(), launch=recorder.launch)
    monkeypatch.setitem(
        BACKENDS, "graphs", lambda dtype, *_, **__: TritonBackend(dtype, target, Replays(counted))
    )
    results = []
    for backend in "triton", "graphs":
        with local_server(checkpoints("deepseek_v3")[0], backend, expert_actors=1) as server:
            results += server.logits([[5, 6, 7, 8, 9]], decoded=3)
    assert torch.equal(*results)
    assert len(replays) >= 2 * 3
