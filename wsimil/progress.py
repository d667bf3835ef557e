"""How steps report to whoever is watching. Notes go to the `wsimil` logger, and counts to a `Meter`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("wsimil")


class Meter:
    """Counts work, silently. The commands install a subclass that shows it."""

    def __init__(self, title: str, unit: str, total: int) -> None:
        self.title, self.unit, self.total, self.done = title, unit, total, 0

    def expect(self, count: int) -> None:
        self.total += count

    def advance(self, count: int = 1) -> None:
        self.done += count

    def close(self) -> None:
        pass


new_meter: Callable[[str, str, int], Meter] = Meter


@contextmanager
def meter(title: str, unit: str, total: int = 0) -> Iterator[Meter]:
    current = new_meter(title, unit, total)
    try:
        yield current
    finally:
        current.close()
