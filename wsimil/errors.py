"""Every error names the thing, the problem and the fix."""

from collections.abc import Iterable


class WsimilError(Exception):
    """A failure that the user can act on. Commands print it as one line and exit with `exit_code`."""

    exit_code = 1

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}" if self.fix else self.problem


class UsageError(WsimilError):
    """A wrong option, or a prerequisite that is missing or out of date."""

    exit_code = 2


class TableError(UsageError):
    """A label table, fold file or annotation file that cannot be used as it is."""


class LeakError(UsageError):
    """A request that would judge a model on patients who shaped it."""


class SlideError(WsimilError):
    """A fault in one slide, which never stops the others."""


class StoreError(WsimilError):
    """A slide file or model folder that cannot be read or written."""


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names` and a count of the rest, for a one-line message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
