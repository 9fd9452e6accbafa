"""The pool as a router sees it. `launch/pool_client.py` implements this with Ray."""

from collections.abc import Callable
from typing import Protocol

from expert_actors.links.interface import Link
from expert_actors.placement.measures import Loads
from expert_actors.pool.reports import RouterReport
from expert_actors.table import ActorInfo, PoolTable
from moeray.results import Rebalance


class Pool(Protocol):
    """A router's way to the expert actors and to their supervisor."""

    address: str  # of this router's node
    other_routers: RouterReport | None

    def first_table(self) -> PoolTable:
        """Blocks until the pool serves."""

    def open_link(self, actor: ActorInfo) -> Link: ...

    def link_name(self, actor: ActorInfo) -> str: ...

    def shares_cores(self, actor: ActorInfo) -> bool:
        """Whether the actor computes on the same CPU cores as this router."""

    def when_answering(self, actor: ActorInfo, then: Callable[[], None]) -> None:
        """Call `then` once the actor answers a ping, if it ever does. This does not block."""

    async def scale(self, actors: int) -> None: ...

    async def drain(self, actor: int) -> None: ...

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance: ...
