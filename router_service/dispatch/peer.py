"""What a router knows of each actor from its own hops."""

from dataclasses import dataclass, field

from expert_actors.links.interface import Link, LinkError, ResourceError
from expert_actors.table import ActorInfo
from router_service.metrics.pool import ActorLoad

_GRACE_SECONDS = 0.5
_SLOWDOWN = 5  # how many times its usual time a hop may take
_SLOW_NETWORK = 5e7  # bytes a second
_MAX_MISSES = 5
_SMOOTHING = 0.05
_FORGIVENESS = 0.99


@dataclass(eq=False)
class Peer:
    """One actor as a router knows it: its links, its pace, and its failures."""

    info: ActorInfo
    load: ActorLoad
    pace: float  # seconds for a unit of work; a guess until its first hop
    idle_links: list[Link] = field(default_factory=list)  # each hop in flight has its own
    suspect: bool = False  # it failed a hop, and gets no more until it answers a ping
    misses: int = 0  # hops failed in a row, by its own fault
    failures: int = 0  # and in all
    error: LinkError | None = None  # why its last hop failed, if it did

    @property
    def is_stuck(self) -> bool:
        return self.misses >= _MAX_MISSES

    def timeout(self, work: int, queued_work: int, size: int) -> float:
        """The seconds for a hop. They double with each miss, so that a slow actor can finish."""
        usual = self.pace * (_SLOWDOWN * work + queued_work) + size / _SLOW_NETWORK
        return (_GRACE_SECONDS + usual) * 2.0 ** min(self.misses, _MAX_MISSES)

    def record_reply(self, work: int, busy_seconds: float) -> None:
        pace = busy_seconds / work
        if self.load.rows and not self.misses:  # one hiccup must not scare the work away
            pace = self.pace + _SMOOTHING * (min(pace, 3 * self.pace) - self.pace)
        self.pace = pace
        self.misses = 0
        self.error = None

    def record_idle(self, best_pace: float) -> None:
        """An actor that gets no work cannot show that it has sped up, so it is slowly forgiven."""
        self.pace = max(self.pace * _FORGIVENESS, best_pace * _FORGIVENESS)

    def record_failure(self, error: LinkError) -> None:
        """If it is to blame, its links are retired: a frozen actor can wake and write to one."""
        self.suspect = True
        self.error = error
        if not isinstance(error, ResourceError):
            self.idle_links = []
            self.misses += 1
            self.failures += 1
