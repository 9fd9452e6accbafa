"""Measures the machine's two ceilings, and splits a step into products, attention, hop and glue.

    python -m benchmarks.step_profile [MODEL]

It runs the real decoder against real actors, without the APIs. MOERAY_* variables apply.
"""

import asyncio
import os
import sys
import time
from collections import Counter
from functools import partial
from itertools import islice

from router_service.launch.worker_setup import LIBRARY_VARIABLES

os.environ.update(LIBRARY_VARIABLES)  # read as torch loads

from router_service.bench.workloads import prose_tokens
from router_service.launch.ports import hold_ports
from router_service.launch.ray_runtime import ray_runtime
from router_service.planning.preflight import plan_server
from router_service.settings import load_settings

OPERATIONS = (
    "add_rms_norm",
    "norm_spans",
    "linear",
    "linear_by_head",
    "copy_columns",
    "rope_and_cache",
)
OPERATIONS += ("attention", "gate", "combine")
CASES = {  # sequences, tokens of context, tokens in the step, repeats
    "decode x1": (1, 128, 1, 100),
    "decode x16": (16, 160, 1, 12),
    "prefill 2 x 512": (1, 0, 512, 2),
}


class Stopwatch:
    def __init__(self):
        self.spent, self._listed = Counter(), None

    def watch(self, owner, name):
        method = getattr(owner, name)
        setattr(owner, name, lambda *arguments: self._run(name, method, *arguments))

    def capture_apart(self, capture, work):
        """Each operation as a replay of its own, so that it can be timed."""
        self._listed = listed = []
        work()
        self._listed = None
        replays = [(name, capture(operation)) for name, operation in listed]
        return lambda: [self._run(*each) for each in replays]

    def _run(self, name, method, *arguments):
        if self._listed is not None:
            return self._listed.append((name, partial(method, *arguments)))
        start = time.perf_counter()
        result = method(*arguments)
        self.spent[name] += time.perf_counter() - start
        return result


def profile(core, metrics, prose, spent):
    """It runs on the engine's thread, and takes the engine's own steps."""
    from moeray.engine.sampling.sampler import Sampler
    from moeray.engine.sequence import Sequence

    def steps(count):
        for _ in range(count):
            core.step()

    for case, (count, context, tokens, repeats) in CASES.items():
        prompts = [list(islice(prose, context or tokens * repeats)) for _ in range(count)]
        sequences = [Sequence(prompt, 1000, Sampler(), lambda _: None) for prompt in prompts]
        core.add(*sequences)
        if context:  # read the prompts, and decode until the replays are recorded
            steps(count * context // 512 + 5)
        spent.clear()
        for actor in metrics.actors.values():
            actor.busy_seconds = 0
        start = time.perf_counter()
        steps(repeats)
        total = time.perf_counter() - start
        core.abort(*sequences)
        spent["glue"] = total - spent.total()
        spent["experts"] = max(actor.busy_seconds for actor in metrics.actors.values())
        spent["hop"] = spent.pop("dispatch") + spent.pop("_collect") - spent["experts"]
        parts = ", ".join(f"{name} {1e3 * s / repeats:.2f}" for name, s in spent.most_common())
        print(f"{case}: {1e3 * total / repeats:.1f} ms = {parts}")


async def run(plan, settings, prose):
    from benchmarks.ceilings import describe_ceilings
    from expert_actors.lifetime import PoolOwner
    from expert_actors.pinning import open_checkpoint
    from moeray.kernels.choose import cpu_backend
    from moeray.kernels.replays import Replays
    from moeray.machine import usable_cores
    from router_service.dispatch.dispatcher import Dispatcher
    from router_service.launch.pool_client import PoolClient
    from router_service.router import Router

    backend, stopwatch = cpu_backend(plan.model.precision, usable_cores()), Stopwatch()
    owner = PoolOwner(plan.model, plan.pool)
    pool = PoolClient(plan, settings, backend)
    router = Router(plan, settings, backend, pool, open_checkpoint(plan.model))
    runner = backend._runner
    runner.replays = Replays(partial(stopwatch.capture_apart, runner.calls.capture))
    for name in OPERATIONS:
        stopwatch.watch(backend, name)
    for name in "dispatch", "_collect":
        stopwatch.watch(Dispatcher, name)
    engine = router.generation.engine
    print(await asyncio.wrap_future(engine.call(partial(describe_ceilings, plan.model.precision))))
    work = partial(profile, engine.core, router.pool_metrics, prose, stopwatch.spent)
    await asyncio.wrap_future(engine.call(work))
    owner.stop()


def main():
    flags = {"grpc_port": 0, "http_port": 0, "prefix_cache": False, "speculation": False}
    flags["prompt_tokens_beside_streams"] = 512
    if sys.argv[1:]:
        flags["model"] = sys.argv[1]
    settings = load_settings(flags)
    plan, prose = plan_server(settings), prose_tokens(settings.model)
    with hold_ports(settings) as ports, ray_runtime(settings, ports):
        asyncio.run(run(plan, settings, prose))


if __name__ == "__main__":
    main()
