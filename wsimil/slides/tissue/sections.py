"""Telling tissue from glass: solid tissue by its colour or texture, and fat and loose cells by their stained specks."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.slides.tissue.glass import Balanced
from wsimil.slides.tissue.morphology import Pixels, above, closed, filled, opened, shrunk, stretched, window

# Levels are of 255.
GLASS_LEVEL = 240  # pale haematoxylin can be bluer than the glass is bright
DETAIL_LEVEL = 2  # how much darker than its surroundings a membrane is, at least
TINT_LEVEL = 2  # and how much more stained, unless it is dust
CELL_LEVEL = 8  # the same two, for a whole cell
CELL_TINT_LEVEL = 4
DETAIL_COVER = 100  # how much of a coarse pixel is detail, where unstained tissue lies

COARSE_MPP = 32
DETAIL_UM = 56
GAP_UM = 40  # narrower gaps are part of the tissue
HOLE_UM = 200  # and so are smaller holes, such as lumens
AREA_UM = 160  # a narrower unstained thing is dust or a scratch
FAT_CELL_UM = 160
FAT_HOLE_UM = 400  # fat's membranes are so thin that some go unseen
CELL_FIELD_UM = 1500  # loose cells count where a square of this side holds several: a lone one is debris
CELLS_IN_FIELD = 6
CELL_CLUMP_UM = 170  # anything longer is a strand of tissue
CELL_SURROUND_UM = 160  # enough to fill a quarter of a 128 µm tile, wherever in it the cell lies


def find_sections(balanced: Balanced, clean: Pixels, mpp: float) -> NDArray[np.bool_]:
    """Mark the tissue on an overview at `mpp` µm/px, looking only where the mask `clean` is 255."""
    step = max(1, round(COARSE_MPP / mpp))
    coarse_mpp = mpp * step
    detail, membranes, cells = (mask & clean for mask in _specks(balanced, mpp))
    detail = shrunk(closed(detail, GAP_UM, mpp), step)
    membranes = above(shrunk(membranes, step), 0)
    cells = above(shrunk(cells, step), 0)

    stained = closed(balanced.stained() & clean, GAP_UM, mpp)
    solid = above(shrunk(stained, step), 127)
    # The edge of solid tissue rings under JPEG compression, which looks like specks.
    apart: Pixels = cv2.bitwise_not(cv2.dilate(opened(solid, AREA_UM, coarse_mpp), window(AREA_UM, coarse_mpp)))
    textured = opened(filled(solid | above(detail, DETAIL_COVER), HOLE_UM, coarse_mpp), AREA_UM, coarse_mpp)
    textured &= apart | cv2.erode(textured, np.ones((3, 3), np.uint8))  # where there is stain, it gives the edge
    sparse = _fat(membranes & apart, solid, coarse_mpp) | _loose_cells(cells & apart, coarse_mpp)
    return ((stained | stretched(textured | sparse, clean.shape)) & clean) > 0


def _specks(balanced: Balanced, mpp: float) -> tuple[Pixels, Pixels, Pixels]:
    """Thin dark things: all of them, those that are stained, and those stained as deeply as a cell.

    A step or a slope in brightness is not one. Dust is grey, and dried reagent is brown, so neither counts as stained.
    """
    red, green, blue = cv2.split(cv2.GaussianBlur(balanced.with_glass_at(GLASS_LEVEL), (3, 3), 0))
    depth = cv2.subtract(closed(green, DETAIL_UM, mpp), green)
    eosin = cv2.subtract(cv2.subtract(red, green), cv2.subtract(green, blue))
    haematoxylin = cv2.subtract(blue, cv2.min(red, green))
    tint = cv2.max(eosin, haematoxylin)
    tint = cv2.subtract(tint, opened(tint, AREA_UM, mpp))
    depth_noise = 3 * balanced.noise(depth)
    tint_noise = 1.5 * balanced.noise(tint)
    detail = above(depth, balanced.gain * DETAIL_LEVEL + depth_noise)
    membranes = detail & above(tint, TINT_LEVEL + tint_noise)
    cells = above(depth, balanced.gain * CELL_LEVEL + depth_noise) & above(tint, CELL_TINT_LEVEL + tint_noise)
    return detail, membranes, cells


def _fat(membranes: Pixels, solid: Pixels, mpp: float) -> Pixels:
    """The areas that `membranes` span, joined to the `solid` tissue. Large holes in solid tissue stay open."""
    lobules = filled(closed(membranes, FAT_CELL_UM, mpp), FAT_HOLE_UM, mpp)
    lobules = opened(lobules, FAT_CELL_UM / 2, mpp)  # a lone speck must not stretch the tissue beside it
    areas = filled(closed(solid | lobules, FAT_CELL_UM, mpp), HOLE_UM, mpp)
    # A pixel holds a membrane if any of it does, which has widened every section.
    return cv2.erode(opened(areas, AREA_UM, mpp), np.ones((3, 3), np.uint8))


def _loose_cells(cells: Pixels, mpp: float) -> Pixels:
    """The surroundings of those `cells` that lie among others, as in a smear."""
    _, parts, stats, centres = cv2.connectedComponentsWithStats(cells)
    small = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) * mpp <= CELL_CLUMP_UM
    small[0] = False  # the background
    columns, rows = np.rint(centres[small]).astype(np.intp).T
    points = np.zeros(cells.shape, np.float32)
    points[rows, columns] = 1
    neighbours = cv2.boxFilter(
        points, -1, window(CELL_FIELD_UM, mpp).shape, normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    loose = small[parts] & (neighbours > CELLS_IN_FIELD - 0.5)
    return cv2.dilate(cells * loose, window(CELL_SURROUND_UM, mpp))
