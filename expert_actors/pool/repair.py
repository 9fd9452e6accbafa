"""Whether missing experts are on their way back, which decides how long requests wait."""

from dataclasses import dataclass

_MOST_WASTED_ATTEMPTS = 4


@dataclass
class RepairProgress:
    """A count that grows for as long as a repair moves on. Routers time out when it stands still.

    A crash loop is busy too, but gets nowhere. So once several attempts have been cut short,
    activity no longer counts, until fewer experts are missing than at any time in this outage.
    """

    count: int = 0
    fewest_missing: int = 0  # 0 between outages
    wasted_attempts: int = 0
    is_under_way: bool = False

    def note_missing(self, experts: int) -> None:
        if experts < self.fewest_missing or not self.fewest_missing:
            self.fewest_missing, self.wasted_attempts, self.is_under_way = experts, 0, False

    def note_activity(self) -> None:
        """An actor has got further with its start, or has read more experts."""
        if self.fewest_missing and self.wasted_attempts < _MOST_WASTED_ATTEMPTS:
            self.count += 1
            self.is_under_way = True

    def note_interruption(self) -> None:
        """Interruptions with no activity between them, as when a node dies, count as one."""
        if self.is_under_way:
            self.wasted_attempts += 1
        self.is_under_way = False
