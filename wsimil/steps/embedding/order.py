"""What each slide should have from an encoder, and what it still lacks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.store.keys import Method
from wsimil.store.slide_file import Result, SlideFile
from wsimil.store.writer import commit

RowsOf = Callable[[SlideFile, Result], NDArray[np.intp]]


def latest_tiles(file: SlideFile) -> Result:
    if (tiles := file.latest("tiles", imported=False)) is None:
        fix = "run wsimil tile --structures" if file.latest_structures() else "run wsimil tile on the slide"
        raise SlideError(f"{file.slide} has not been tiled", fix)
    if (regions := file.latest("regions")) and regions.method != tiles.method.root:
        raise SlideError(f"{file.slide} has been segmented since it was tiled", "run wsimil tile --structures")
    return tiles


class Shortfall(NamedTuple):
    """A slide lacks its `features`, or its views, or of a selection these `rows`."""

    file: SlideFile
    tiles: Result
    features: bool
    rows: NDArray[np.intp] | None = None


@dataclass(frozen=True)
class Order:
    """Features by `encoder`, whose parent is ignored: of all tiles, or of those that `rows_of` selects.

    With `promote`, they become each slide's latest. A `bare` order names no encoder, and so does not put features
    that a slide already has before imported ones, or those of its selected tiles.
    """

    encoder: Method
    tiles_of: Callable[[SlideFile], Result] = latest_tiles
    rows_of: RowsOf | None = None
    views: int = 0
    promote: bool = True
    force: bool = False
    bare: bool = False

    def methods(self, tiles: Result) -> list[Method]:
        features = replace(self.encoder, kind="selected" if self.rows_of else "embeddings", parent=tiles.method)
        return [features, Method("views", 1, {"count": self.views}, features)][: 1 + bool(self.views)]

    def settle(self, path: Path) -> Shortfall | None:
        """What the slide file lacks. If that is nothing, its results are promoted."""
        file = SlideFile.open(path)
        tiles = self.tiles_of(file)
        file.source_path()  # a replaced slide is never current
        found = [None if self.force else file.find(method) for method in self.methods(tiles)]
        if self.rows_of:
            rows = np.setdiff1d(self.rows_of(file, tiles), file.read(found[0], "rows") if found[0] else [])
            if len(rows):
                return Shortfall(file, tiles, True, rows)
        elif not all(found):
            return Shortfall(file, tiles, not found[0])
        results = [result for result in found if result]
        unchanged = self.bare and all(file.latest(result.method.kind, imported=False) == result for result in results)
        if self.promote and not unchanged:
            commit(file, latest=results)
        return None
