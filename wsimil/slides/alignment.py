"""Check that the tissue on an overview is where level 0 has it."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.slides.slide import Pixels, Slide

_BLOCK_PX = 4  # of the overview; one block is compared at each place
_MARGIN_BLOCKS = 7  # the side of the solid tissue around each place, so that a level may be 3 blocks off
_TISSUE_DEPTH = 25  # how much darker than glass solid tissue is, of 255
_DIRECTIONS = 12
_MOST_MISSING = 2
_SEARCH_GRID = 6
_MOST_READ_PX = 512
_UNSCANNED = 254


def check_alignment(slide: Slide, level: int, overview: Pixels) -> None:
    """Refuse a slide whose tissue, as `level` shows it, reaches to where level 0 has glass.

    A wrong scale or offset shows first at the tissue's extremes, so those are the places that are read.
    """
    shape = np.array(overview.shape[1::-1]) // _BLOCK_PX
    block_px = _BLOCK_PX * np.divide(slide.sizes[0], overview.shape[1::-1])
    if level == 0 or shape.min() < _MARGIN_BLOCKS or block_px[0] > _MOST_READ_PX:
        return
    whole_blocks = overview[: shape[1] * _BLOCK_PX, : shape[0] * _BLOCK_PX]
    blocks = cv2.resize(whole_blocks, shape.tolist(), interpolation=cv2.INTER_AREA).min(axis=2)
    scanned = blocks[blocks < _UNSCANNED]
    if not scanned.size:
        return
    glass = np.percentile(scanned, 95)
    solid = ((blocks < glass - _TISSUE_DEPTH) & (blocks > 10)).view(np.uint8)
    inner = cv2.erode(solid, np.ones((_MARGIN_BLOCKS, _MARGIN_BLOCKS), np.uint8), borderValue=0)

    def brightness(place: NDArray[np.intp]) -> float:
        side = round(block_px[0])
        x, y = np.rint((place + 0.5) * block_px - side / 2).astype(int).tolist()
        pixels = slide.sample(x, y, side)
        return _UNSCANNED if pixels is None else float(pixels.mean(axis=(0, 1)).min())

    found = [brightness(place) for place in _extremes(inner)]
    missing = [value for value in found if glass - _TISSUE_DEPTH / 3 < value < _UNSCANNED]
    if len(missing) <= _MOST_MISSING:
        return
    # A level 0 with no tissue at all gives nothing to line up with.
    grid = ((np.array(cell) + 0.5) * shape // _SEARCH_GRID for cell in np.ndindex(_SEARCH_GRID, _SEARCH_GRID))
    if min(found) < glass - _TISSUE_DEPTH or any(brightness(place) < glass - _TISSUE_DEPTH for place in grid):
        raise SlideError(
            f"{slide.path.name} has a level, reduced {slide.downsamples[level]:.3g} times, "
            "that shows tissue where the full resolution has glass",
            "its pyramid is misaligned; convert the slide again from the scanner's file",
        )


def _extremes(mask: NDArray) -> NDArray[np.intp]:
    """The (x, y) of the marked pixels that lie furthest in each direction, each once."""
    points = cv2.findNonZero(mask)
    if points is None:
        return np.empty((0, 2), np.intp)
    hull = cv2.convexHull(points).reshape(-1, 2)
    angles = np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS
    return hull[np.unique(np.argmax(hull @ np.array([np.cos(angles), np.sin(angles)]), axis=0))]
