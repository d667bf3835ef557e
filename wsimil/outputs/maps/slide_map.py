"""One slide's map: where its tiles and structures lie, and what a model made of them.

The heatmaps, the GeoJSON and the viewer all draw from this, in uncropped level-0 pixels.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.outputs.maps.scales import Floats, Scores
from wsimil.slides.overview import upright_squares
from wsimil.slides.structures import Layout
from wsimil.store.slide_file import Result, SlideFile

Box = tuple[float, float, float, float]  # left, top, right, bottom


class Grid(NamedTuple):
    """Upright tiles of `side`, with their top left `corners` [N, 2]."""

    corners: NDArray[np.int64]
    side: float

    def squares(self) -> Floats:
        return upright_squares(self.corners, self.side)


@dataclass(frozen=True)
class Classified:
    """The class `probabilities` [R, C] of a slide's structures, and the class [R] that the model's rule predicts."""

    classes: tuple[str, ...]
    probabilities: Floats
    predicted: NDArray[np.intp]

    @property
    def counts(self) -> list[int]:
        return np.bincount(self.predicted, minlength=len(self.classes)).tolist()

    def surest(self, label: int, most: int) -> NDArray[np.intp]:
        """The structures predicted as `label`, the likeliest first."""
        found = np.flatnonzero(self.predicted == label)
        return found[np.argsort(-self.probabilities[found, label], kind="stable")[:most]]


@dataclass(frozen=True, eq=False)
class SlideMap:
    """`path` is the slide, if it is at hand. Imported coordinates `in_microns` stand in for pixels, at 1 µm each."""

    slide: str
    path: Path | None
    size: tuple[int, int]
    mpp: float | None
    tiles: Grid | Layout
    in_microns: bool = False
    scores: Scores | None = None
    classified: Classified | None = None
    caption: str = ""  # the label and the prediction, and whose they are
    scanner: str = ""  # its format's vendor, and then its device
    stale: bool = False  # the model's inputs have changed since it was fitted

    @classmethod
    def of(cls, file: SlideFile, tiles: Result) -> Self:
        """The bare map of `tiles`, or of structures that have none yet."""
        path, source = file.source_path(), file.source
        if tiles.method.of_structures:
            assert source
            layout = file.layout(tiles) if tiles.method.kind == "tiles" else Layout(file.structures(tiles), None, None)
            return cls(file.slide, path, (source.width, source.height), source.mpp, layout, scanner=source.scanner)
        grid, in_microns = _grid(file, tiles), bool(tiles.details.get("in_microns"))
        if source is None:
            width, height = np.ceil(grid.corners.max(0) + grid.side).astype(int).tolist()
            return cls(file.slide, None, (width, height), 1.0 if in_microns else tiles.details["mpp"], grid, in_microns)
        if in_microns:
            grid = Grid(np.rint(grid.corners / source.mpp).astype(np.int64), grid.side / source.mpp)
        return cls(file.slide, path, (source.width, source.height), source.mpp, grid, scanner=source.scanner)

    @classmethod
    def latest(cls, file: SlideFile) -> Self:
        """The bare map of what was last done to the slide."""
        tiles, regions = file.latest("tiles"), file.latest("regions")
        if regions and regions.method.of_structures and not (tiles and tiles.method.root == regions.method):
            return cls.of(file, regions)
        if tiles is None:
            raise SlideError(f"{file.slide} has no current tiles", "run wsimil tile on it")
        return cls.of(file, tiles)

    @cached_property
    def squares(self) -> Floats:
        """Each tile's four corners, [N, 4, 2]."""
        return self.tiles.squares()

    @cached_property
    def boxes(self) -> Floats:
        """The `Box` of each structure or, where there are none, of each tile."""
        if isinstance(self.tiles, Layout):
            return shapely.bounds(self.tiles.structures.shapes)
        return np.hstack([self.tiles.corners, self.tiles.corners + self.tiles.side])

    @property
    def extent(self) -> Box:
        """The mapped tissue and a margin, without the glass that is most of some slides."""
        low, high = self.boxes[:, :2].min(0), self.boxes[:, 2:].max(0)
        margin = 0.04 * (high - low).max()
        end = np.minimum(high + margin, np.maximum(high, self.size)) if self.path else high + margin
        start = np.maximum(low - margin, np.minimum(low, 0)) if self.path else low - margin
        return start[0], start[1], end[0], end[1]


def _grid(file: SlideFile, tiles: Result) -> Grid:
    if not tiles.details.get("has_coords", True):
        raise SlideError(
            f"{file.slide} was imported without coordinates, so its tiles have no place on a map",
            "import feature files that have them",
        )
    corners = file.read(tiles, "coords")
    return Grid(corners, tiles.details["side"] or _spacing(file.slide, corners))


def _spacing(slide: str, corners: NDArray[np.int64]) -> float:
    """The commonest step between neighbours in a row or column, for tiles that were imported without a size."""
    steps = []
    for points in (corners, corners[:, ::-1]):
        moves = np.diff(points[np.lexsort(points.T)], axis=0)
        steps.append(moves[(moves[:, 1] == 0) & (moves[:, 0] > 0), 0])
    lengths, counts = np.unique(np.concatenate(steps), return_counts=True)
    if not len(lengths):
        raise SlideError(f"{slide} was imported without a tile size", "import it with its patches/ folder")
    return float(lengths[counts.argmax()])
