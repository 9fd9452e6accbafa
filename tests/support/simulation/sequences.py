"""Draws a pool and a sequence of faults and commands from a seed, and runs them."""

import asyncio
import math
import random
from collections import Counter
from dataclasses import replace

from moeray.errors import MoerayError, NotFound, Refused
from tests.support.simulation.pool import EXPERTS, Layout, SimulatedPool
from tests.support.simulation.virtual_time import run_in_virtual_time

EVENT_WEIGHTS = {
    "kill": 4,
    "freeze": 4,
    "freeze_and_kill": 3,
    "scale": 4,
    "drain": 3,
    "rebalance": 4,
    "fail_loads": 3,
    "hang_load": 2,
    "cancel_command": 1,
    "pause_router": 1,
    "restart_supervisor": 2,
    "lose_node": 1,
}
MOVE_CALLS = "load", "hold", "keep_only"


def run_sequence(seed, real_planner=False):
    """Raises an AssertionError with the whole history if an invariant breaks."""
    sequence = Sequence(seed, real_planner)
    try:
        run_in_virtual_time(sequence.run())
    except AssertionError as error:
        raise AssertionError(f"Seed {seed}: {error}") from error.__cause__
    return sequence


def random_layout(draw):
    actors, replicas = draw.choice([2, 2, 3, 3, 4]), draw.choice([1, 1, 2])
    nodes, gpus_per_node = draw.choice([1, 1, 2, 3]), draw.choice([0, 0, 0, 2])
    share_experts = draw.random() < 0.5
    if draw.random() < 0.3:  # only with several shared stores can one actor free another's experts
        actors, nodes, gpus_per_node, share_experts = 4, 2, 0, True
    fewest_slots = math.ceil(EXPERTS * replicas / actors)
    if share_experts and replicas > 1:  # a store has no twins, so its actors' slots may not add up
        fewest_slots = EXPERTS
    return Layout(
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        layers=draw.choice([1, 1, 2, 5]),  # five take two waves
        actors=actors,
        replicas=replicas,
        share_experts=share_experts,
        slots=draw.choice([EXPERTS, EXPERTS, fewest_slots]),
        review_seconds=draw.choice([60.0, 60.0, 2.0]),
    )


class Sequence:
    """One run. Each event is a method, which is given an actor to pick on."""

    def __init__(self, seed, real_planner):
        self._random = random.Random(seed)
        layout = replace(random_layout(self._random), real_planner=real_planner)
        self.pool = SimulatedPool(layout, seed)
        self.events = Counter()
        self.events_in_moves = Counter()  # those that came as an actor loaded, held or freed
        self.seconds = 0.0
        self._machines = self.pool.machines
        self._commands = {}  # each task, with its method and arguments
        self._sizes = {layout.actors}  # those that the answers to commands allow

    async def run(self):
        self._loop = asyncio.get_running_loop()
        async with self.pool as pool:
            await pool.until_whole()
            for _ in range(self._random.randint(4, 10)):
                actor = await self._next_moment()
                (event,) = self._random.choices(list(EVENT_WEIGHTS), list(EVENT_WEIGHTS.values()))
                self.events[event] += 1
                if any(each.running_call in MOVE_CALLS for each in self._machines.alive()):
                    self.events_in_moves[event] += 1
                await getattr(self, event)(actor)
                pool.check(event)
            await pool.until_whole(self._commands)
            if not pool.violations and len(pool.table.actors) not in self._sizes:
                pool.violate(f"the pool has {len(pool.table.actors)} actors, not {self._sizes}")
            for command in self._commands:
                if command.done() and not command.cancelled():
                    command.result()
            self.seconds = self._loop.time()

    async def kill(self, actor):
        self.pool.note(f"kill actor {actor.id}")
        if actor.is_alive:
            actor.die()

    async def freeze(self, actor):
        """Briefly, or until the actor is late, or until the supervisor has had to end it."""
        (seconds,) = self._random.choices([0.4, 1.8, 3.0, 1000.0], [3, 4, 2, 1])
        self.pool.note(f"freeze actor {actor.id} for {seconds} s")
        actor.freeze()
        self._loop.call_later(seconds, actor.thaw)

    async def freeze_and_kill(self, actor):
        """Another store is lost, so that a repair goes on while this actor is frozen."""
        self.pool.note(f"freeze actor {actor.id} for 2.5 s")
        actor.freeze()
        self._loop.call_later(2.5, actor.thaw)
        others = [each for each in self._machines.alive() if each.store is not actor.store]
        for other in others:
            if other.store is others[0].store:
                await self.kill(other)

    async def scale(self, actor):
        self._send("scale", self._random.randint(1, 5))

    async def drain(self, actor):
        self._send("drain", actor.id)

    async def rebalance(self, actor):
        self._send("rebalance", None, False)

    async def fail_loads(self, actor):
        actor.failing_loads = self._random.choice([1, 1, 2, 3])
        self.pool.note(f"fail the next {actor.failing_loads} loads of actor {actor.id}")

    async def hang_load(self, actor):
        actor.hang_seconds = self._random.choice([2.0, 17.0, 1e6])
        self.pool.note(f"hang the next load of actor {actor.id} for {actor.hang_seconds} s")

    async def cancel_command(self, actor):
        for command, (method, *_) in self._commands.items():
            if command.cancel():
                self.pool.note(f"cancel {method}")
                return

    async def pause_router(self, actor):
        self.pool.router_pause = self._random.choice([0.5, 3.0])
        self.pool.note(f"pause the router for {self.pool.router_pause} s")

    async def restart_supervisor(self, actor):
        """Ray sends the unanswered calls again, to the new supervisor."""
        self.pool.note("restart the supervisor")
        unanswered = [call for command, call in self._commands.items() if not command.done()]
        await self.pool.crash_supervisor()
        await asyncio.sleep(self._random.uniform(0.01, 0.5))
        self.pool.start_supervisor()
        for call in unanswered:
            self._send(*call)

    async def lose_node(self, actor):
        """Any but the head. Another node takes its place."""
        node, noticed_after = actor.reservation.node, self._random.choice([0.5, 3.0])
        if node != "node-0" and node in self._machines.nodes:
            self.pool.note(f"lose {node}, which is noticed after {noticed_after} s")
            self._machines.lose_node(node, noticed_after)
        self.pool.note("add a node")
        self._machines.add_node()

    async def _next_moment(self):
        """Waits a while, or for one of a move's calls to be sent. Returns an actor to pick on."""
        awaited, called = self._random.choice([None, *MOVE_CALLS]), self._loop.create_future()

        def on_call(name, actor):
            if name == awaited and not called.done():
                called.set_result(actor)

        self._machines.on_call = on_call
        is_changing = self.pool.flaw() or not all(each.done() for each in self._commands)
        await asyncio.wait([called], timeout=self._random.uniform(0, 1.5 if is_changing else 0.2))
        if called.done():
            await asyncio.sleep(self._random.choice([0, 0.005, 0.02]))
            if self._random.random() < 0.6:
                return called.result()
        return self._random.choice(self._machines.alive() or [self._machines.actors[0]])

    def _send(self, *call):
        self.pool.note(f"ask for {call}")
        self._commands[asyncio.create_task(self._command(*call))] = call

    async def _command(self, method, *arguments):
        try:
            await getattr(self.pool.supervisor, method)(*arguments)
        except (Refused, NotFound):
            pass
        except MoerayError:
            self._sizes |= self._sizes_after(method, *arguments)
        except asyncio.CancelledError:
            self._sizes |= self._sizes_after(method, *arguments)
            raise
        else:
            self._sizes = self._sizes_after(method, *arguments)
            if method == "drain" and self._machines.actors[arguments[0]].is_alive:
                self.pool.violate(f"actor {arguments[0]} was drained, and still runs")

    def _sizes_after(self, method, *arguments):
        if method == "scale":
            return {arguments[0]}
        if method == "rebalance":
            return self._sizes
        smaller = {size - 1 for size in self._sizes}
        # To drain an actor that is already leaving makes the pool no smaller. One may be leaving
        # after a restart, after a scale-up that was undone, or to start on an emptier device.
        signs = "restart the supervisor", "The order to scale", f"Draining actor {arguments[0]} "
        if any(sign in line for line in self.pool.history for sign in signs):
            return smaller | self._sizes
        return smaller
