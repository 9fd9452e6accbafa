"""A whole router with its shards in one process, joined by real shared-memory links."""

import asyncio
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import torch

from expert_actors.links.interface import Reply
from expert_actors.links.shared_memory import SharedMemoryLink, listen
from expert_actors.placement.cover import cover
from expert_actors.placement.measures import StoreCapacity
from expert_actors.table import ActorInfo, PoolFacts, PoolTable
from moeray import Generation
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.engine.cache.sizing import cache_bytes, size_cache
from moeray.engine.sampling.sampler import Sampler
from moeray.engine.sequence import Sequence
from moeray.experts.shard import Shard, warm_up
from moeray.kernels.grouping import work_of
from moeray.model.spec import ModelSpec
from moeray.preflight import describe_model, fix_version
from moeray.text.request import GenerationRequest
from router_service.planning.plan import Plan
from router_service.router import Router
from router_service.settings import Settings
from tests.support.backends import BACKENDS


class SteadyLink(SharedMemoryLink):
    """A link on which a busy machine makes no actor late or slow, so hops go the same way each run.

    It times out only while `frozen` is set, and reports a time in proportion to the work.
    """

    def __init__(self, frozen, *arguments):
        super().__init__(*arguments)
        self._frozen = frozen

    def send(self, batch, groups):
        self._busy_seconds = work_of(groups) * 1e-6
        super().send(batch, groups)

    def receive(self, timeout):
        while not (self._frozen.is_set() or self._poll.poll(50)):
            pass
        return Reply(super().receive(timeout).rows, self._busy_seconds)


class LocalPool:
    """Shards with a fixed placement. With `probes` a list, the test says when one answers again."""

    address, other_routers = "127.0.0.1", None

    def __init__(self, model, settings, new_backend):
        spec, actors = model.spec, settings.expert_actors or 2
        loads = np.zeros(spec.grid)
        nothing = np.zeros((actors, *loads.shape), bool)
        capacities = [StoreCapacity(spec.experts.count)] * actors
        self._placement = cover(loads, capacities, nothing, settings.expert_replicas)
        self._step_tokens = settings.step_tokens
        on_device = new_backend().name.startswith("triton")
        self.shards = [Shard(spec, new_backend(), on_device=on_device) for _ in capacities]
        self.probes = None
        self.frozen = [threading.Event() for _ in capacities]
        self.pinned = PinnedCheckpoint(model.version)
        for shard, experts in zip(self.shards, self._placement, strict=True):
            shard.load(self.pinned, experts, version=1)
            shard.hold(experts)
        warm_up(spec, new_backend(), settings.step_tokens)

    def first_table(self):
        host, actors = (os.getpid(), "here", "127.0.0.1", 1, 1 << 30), []
        for number, shard in enumerate(self.shards):
            started = {"kernels": shard.backend.name, "doorbell": listen(shard)}
            actors.append(ActorInfo(number, *host, "ready", device="cpu", **started))
        return PoolTable(1, tuple(actors), self._placement, PoolFacts(1, False, False, 0, 0, 0))

    def shares_cores(self, actor):
        return True

    def link_name(self, actor):
        return SharedMemoryLink.name

    def open_link(self, actor):
        shard, frozen = self.shards[actor.id], self.frozen[actor.id]
        sizes = shard.spec.experts, shard.backend, self._step_tokens
        return SteadyLink(frozen, actor.doorbell, *sizes)

    def when_answering(self, actor, then):
        then() if self.probes is None else self.probes.append(then)


class TeacherForcing(Sampler):
    """Chooses given tokens, and keeps each row of logits that the engine has it score."""

    def __init__(self, tokens):
        super().__init__()
        self.rows, self._tokens = [], iter(tokens)

    def choose(self, logits):
        return next(self._tokens)

    def score(self, logits, token, top):
        self.rows.append(torch.tensor(logits))
        return super().score(logits, token, top)


@dataclass
class LocalServer:
    router: Router
    pool: LocalPool
    shards: list[Shard]

    @property
    def admin(self):
        return self.router.admin

    @property
    def engine(self):
        return self.router.generation.engine

    @property
    def scheduler(self):
        return self.engine.core.scheduler

    def metric(self, name, **labels):
        return self.router.registry.get_sample_value(f"moeray_{name}", labels)

    async def pieces(self, **fields):
        return [
            piece async for piece in self.router.generation.generate(GenerationRequest(**fields))
        ]

    async def answer(self, **fields):
        return Generation.join(await self.pieces(**fields))

    def generate_many(self, **fields):
        return Generation.join_each(asyncio.run(self.pieces(**fields)))

    def generate(self, **fields):
        return asyncio.run(self.answer(**fields))

    @contextmanager
    def paused(self):
        """The engine takes no step during the block."""
        paused, resumed = threading.Event(), threading.Event()

        def pause():
            paused.set()
            resumed.wait()

        self.engine.call(pause)
        paused.wait()  # the engine takes a step, if it has one, before it takes a call
        try:
            yield
        finally:
            resumed.set()

    def generate_all(self, requests):
        """In order and in one step, however busy the machine is. A failure is its answer."""

        async def together():
            answers = []
            with self.paused():
                for fields in requests:
                    answers.append(asyncio.create_task(self.answer(**fields)))
                    while len(self.scheduler) + sum(task.done() for task in answers) < len(answers):
                        await asyncio.sleep(0.0002)
            return await asyncio.gather(*answers, return_exceptions=True)

        return asyncio.run(together())

    def logits(self, texts, decoded=0):
        """Teacher-force `texts` in packed chunks, and their last `decoded` tokens one at a time."""
        outputs, sequences = SimpleQueue(), []
        for text in texts:
            prompt, rest = text[: len(text) - decoded], text[len(text) - decoded :]
            sampler = TeacherForcing([*rest, 0])
            sequences.append(
                Sequence(prompt, decoded + 1, sampler, outputs.put, logprobs=0, prompt_logprobs=0)
            )
        self.engine.add(*sequences)
        for _ in range(len(texts) * (decoded + 1)):
            if isinstance(output := outputs.get(), Exception):
                raise output
        return [torch.stack(sequence.sampler.rows) for sequence in sequences]


@contextmanager
def local_server(name, backend="native", threads=2, pages=None, **flags):
    settings = Settings(model=str(name), **{"failover_timeout": 400} | flags)
    model = fix_version(describe_model(settings))
    spec, dtype = model.spec, getattr(torch, model.precision.dtype)

    pool = LocalPool(model, settings, lambda: BACKENDS[backend](dtype, 1))
    cache, budget = None, 1 << 29
    if isinstance(spec, ModelSpec):
        if pages:
            budget = cache_bytes(spec, dtype.itemsize, dict.fromkeys(spec.windows, pages))
        cache = size_cache(spec, dtype.itemsize, budget, settings)
    kernels = BACKENDS[backend](dtype, threads, quantize=settings.quantize)
    router = Router(Plan(model, cache, settings.pool(0)), settings, kernels, pool, pool.pinned)
    try:
        yield LocalServer(router, pool, pool.shards)
    finally:
        router.thread.stop()


def bits(answer):
    """Everything in an answer that must not depend on how it was computed."""
    routed = answer.routed_experts
    return (
        answer.text,
        answer.token_ids,
        answer.logprobs,
        answer.prompt_logprobs,
        None if routed is None else np.asarray(routed).tolist(),
    )


def sabotage(server, actor, fault, hop=5):
    """Call `fault(out)` in place of the shard's hop of that number."""
    shard, server.pool.probes = server.shards[actor], []
    run, hops = shard.run, iter(range(10**9))
    shard.run = lambda *given: fault(given[3]) if next(hops) == hop else run(*given)


def crash(out):
    raise RuntimeError("A test broke this shard.")
