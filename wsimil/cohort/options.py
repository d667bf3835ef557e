"""The options that `select` and `fit` share."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from wsimil.specs import BagKind, Task
from wsimil.store.workspace import PathLike


class CohortOptions(TypedDict, total=False):
    """See the commands' help."""

    store: PathLike | None
    labels: PathLike | None
    annotations: PathLike | None
    target: str | None
    patient: str | None
    test: Sequence[str] | None
    where: Sequence[str] | None
    task: Task | None
    order: Sequence[str] | None
    event: str | None
    normal: str | None
    features: str | None
    bag: BagKind | None
    folds: int | None
    splits: PathLike | None
    apart: Literal["site", "scanner"] | None
    resplit: bool
    allow_missing: bool
    piped: bool  # the files came from another process, so any that are absent may have been lost
