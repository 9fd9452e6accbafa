"""What every link does. A hop is one `send` followed by one `receive`."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from moeray.kernels.interface import Groups, Indices, Rows


class LinkError(Exception):
    """The actor failed, went away or missed its deadline. The link must not be used again."""


class ResourceError(LinkError):
    """The hop failed through no fault of the actor's, so replacing that would mend nothing.

    The router had no descriptor or memory for the link, or Ray could not store or carry the rows.
    """


@dataclass(slots=True)
class HopInput:
    """One layer's input, as the actors of one node share it."""

    layer: int
    hidden: Rows  # one for each token
    wanted: list[Indices]  # each of those actors' tokens
    stored: Any = None  # the wanted rows as Ray carries them, made by the first link that has to


class Reply(NamedTuple):
    """An actor's answer to a hop."""

    rows: Rows  # one for each assignment, valid until the link's next hop
    busy_seconds: float


class Link(Protocol):
    """A router's connection to one actor, which carries one hop at a time.

    It closes with its last reference, so that no thread closes one that another waits on.
    """

    name: str

    def send(self, hop: HopInput, groups: Groups) -> None:
        """Starts the actor on its `groups`, without waiting for it."""

    def receive(self, timeout: float) -> Reply:
        """Waits for the answer, at most `timeout` seconds."""
