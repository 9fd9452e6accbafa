"""Single cases of the supervisor's behaviour, on a fake cluster in virtual time."""

import asyncio
from itertools import pairwise

import numpy as np
import pytest
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError

from expert_actors.failures import cluster_error, explain
from expert_actors.pool.errors import ActorLost, ActorOutOfMemory, ActorRaised, is_foreseen
from moeray.errors import MoerayError, Refused, StartupError
from tests.support.simulation.pool import Layout, SimulatedPool
from tests.support.simulation.virtual_time import run_in_virtual_time


def with_pool(**layout):
    """Runs an async test on a pool that serves, and then requires it to become whole again."""

    def decorate(test):
        async def run():
            async with SimulatedPool(Layout(**layout)) as pool:
                await pool.until_whole()
                async with asyncio.timeout(300):
                    await test(pool)
                await pool.until_whole()

        def plain_test():
            run_in_virtual_time(run())

        return plain_test

    return decorate


async def until(condition):
    async with asyncio.timeout(100):
        while not condition():
            await asyncio.sleep(0.01)


def states(pool):
    return {actor.id: actor.state for actor in pool.table.actors}


def plan_nothing_new(loads, stores, current, copies):
    return current


async def abandon(command):
    command.cancel()
    await asyncio.wait([command])


async def restart_supervisor(pool):
    await pool.crash_supervisor()
    pool.start_supervisor()
    await pool.until_whole()


@with_pool()
async def test_a_frozen_actor_is_late_after_a_second_and_replaced_after_ten(pool):
    frozen = pool.machines.actors[0]
    frozen.freeze()
    await asyncio.sleep(0.95)
    assert states(pool) == {0: "ready", 1: "ready"}
    await asyncio.sleep(1.05)
    assert states(pool) == {0: "late", 1: "ready"}
    assert pool.table.placement[1].all()
    await asyncio.sleep(7.9)
    assert frozen.is_alive
    await asyncio.sleep(3)
    assert states(pool) == {1: "ready", 2: "ready"}


@with_pool()
async def test_a_move_that_waits_for_a_frozen_actor_does_not_hold_up_the_repair(pool):
    pool.planner = lambda loads, stores, current, copies: ~current
    pool.machines.on_call = lambda name, actor: pool.machines.actors[0].freeze()
    rebalancing = asyncio.create_task(pool.supervisor.rebalance(None, dry_run=False))
    await asyncio.sleep(2.5)
    assert states(pool) == {0: "late", 1: "ready"}
    assert pool.table.placement[1].all()
    await abandon(rebalancing)
    pool.planner = plan_nothing_new


@with_pool()
async def test_the_pause_before_a_replacement_doubles_up_to_30_seconds(pool):
    times = []
    for newest in range(1, 10):
        await until(lambda newest=newest: newest in pool.machines.actors)
        pool.machines.actors[newest].die()
        times.append(asyncio.get_running_loop().time())
    pauses = [later - earlier for earlier, later in pairwise(times[1:])]
    assert pauses == pytest.approx([1, 2, 4, 8, 16, 30, 30], abs=0.3)


@with_pool(slots=2)
async def test_a_pool_that_has_lost_an_actor_refuses_to_shrink_below_its_needs(pool):
    pool.machines.actors[1].die()
    await until(lambda: states(pool) == {0: "ready"})
    with pytest.raises(Refused, match="Too little memory"):
        await pool.supervisor.scale(1)


@with_pool(actors=1)
async def test_a_drain_does_not_count_on_the_actors_of_an_abandoned_scale_up(pool):
    scaling = asyncio.create_task(pool.supervisor.scale(3))
    await until(lambda: list(states(pool).values()) == ["ready"] * 3)
    await abandon(scaling)
    with pytest.raises(Refused, match="there would be 0"):
        await pool.supervisor.drain(0)


@with_pool(actors=3)
async def test_an_abandoned_scale_down_stays_undone_after_a_restart(pool):
    scaling = asyncio.create_task(pool.supervisor.scale(2))
    await until(lambda: "draining" in states(pool).values())
    await abandon(scaling)
    await restart_supervisor(pool)
    assert states(pool) == {0: "ready", 1: "ready", 2: "ready"}


@with_pool(actors=1, layers=1)
async def test_a_new_supervisor_frees_what_the_old_one_had_begun_to_load(pool):
    pool.planner = lambda loads, stores, current, copies: np.ones_like(current)
    scaling = asyncio.create_task(pool.supervisor.scale(2))
    await until(lambda: states(pool).get(1) == "ready" and pool.machines.actors[1].store.loaded)
    assert not scaling.done()
    pool.planner = plan_nothing_new
    await restart_supervisor(pool)
    assert pool.machines.actors[1].store.loaded == set()


async def hang_in_a_rebalance(pool):
    hung = pool.machines.actors[0]
    hung.hang_seconds = 1e6
    pool.planner = lambda loads, stores, current, copies: ~current
    rebalancing = asyncio.create_task(pool.supervisor.rebalance(None, dry_run=False))
    await until(lambda: hung.hang_seconds == 0)
    pool.planner = pool._random_placement
    return hung, rebalancing


@with_pool()
async def test_an_actor_whose_load_hangs_serves_until_its_replacement_does(pool):
    hung, rebalancing = await hang_in_a_rebalance(pool)
    with pytest.raises(MoerayError, match="read no expert for 15 s"):
        await rebalancing
    while hung.is_alive:
        assert pool.table.placement.any(axis=0).all()
        await asyncio.sleep(0.01)
    await pool.until_whole()
    assert (states(pool), pool.table.facts.restarts) == ({1: "ready", 2: "ready"}, 0)


@with_pool()
async def test_a_new_supervisor_replaces_an_actor_that_hangs_in_the_old_ones_load(pool):
    await hang_in_a_rebalance(pool)
    await restart_supervisor(pool)
    assert states(pool) == {1: "ready", 2: "ready"}


@with_pool()
async def test_only_a_pool_that_has_grown_asks_for_machines(pool):
    await pool.supervisor.scale(1)
    assert pool.machines.device_request is None
    scaling = asyncio.create_task(pool.supervisor.scale(4))
    await until(lambda: pool.machines.device_request == (0, 4))
    await abandon(scaling)
    assert pool.machines.device_request is None


def raised_in_actor(cause):
    return RayTaskError("load", "a traceback", cause).as_instanceof_cause()


@pytest.mark.parametrize(
    ("error", "kind", "foreseen", "message"),
    [
        (ActorDiedError(), ActorLost, True, "The pool failed with ActorDiedError"),
        (OutOfMemoryError("full"), ActorOutOfMemory, True, "with OutOfMemoryError: full"),
        (raised_in_actor(StartupError("No room.")), ActorRaised, True, "No room."),
        (raised_in_actor(RayError("lost")), ActorRaised, True, "with RayError: lost"),
        (raised_in_actor(KeyError("bug")), ActorRaised, False, "with KeyError: 'bug'"),
    ],
)
def test_rays_errors_reach_the_supervisor_as_its_own(error, kind, foreseen, message):
    translated = cluster_error(error)
    assert (type(translated), is_foreseen(translated)) == (kind, foreseen)
    assert message in str(explain(error))
