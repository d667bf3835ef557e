"""How much of a slide is out of focus, estimated from a sample of its tiles."""

import math
from contextlib import suppress

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.slides.slide import Pixels, Slide

FOCUS_MPP = 1.0  # the scale at which edges are measured
COARSEST_MPP = 1.1  # in a coarser scan, sharp tissue and blurred tissue look alike
WINDOW_PX = 64
MOST_SAMPLES = 64
REBLUR_PX = 1.5
LEAST_CONTRAST = 4  # of 255: a window that varies less has no edges to judge
SHARP_RATIO = 2.8  # sharp scans give 4 to 25, and a Gaussian blur of 1.5 µm gives about 2.2


def out_of_focus_share(slide: Slide, mpp: float, coords: NDArray[np.int64], side: float) -> float | None:
    """The share of the tiles at `coords` [N, 2] that are blurred, or None if none can be judged.

    `mpp` is the slide's resolution, and `coords` and `side` are in level-0 pixels.
    """
    if mpp > COARSEST_MPP or not len(coords):
        return None
    level = slide.level_for(FOCUS_MPP / mpp)
    downsample = slide.downsamples[level]
    read_px = round(WINDOW_PX * FOCUS_MPP / mpp / downsample)
    centres = (_spread_sample(coords) + side / 2) / downsample
    corners = (centres // read_px).astype(int) * read_px  # on this grid, most windows lie in one stored tile
    corners = np.minimum(corners, np.subtract(slide.sizes[level], read_px)).clip(0)
    ratios = []
    for x, y in corners.tolist():
        with suppress(SlideError):  # a damaged tile is reported by the step that needs its pixels
            ratios.append(sharpness(slide.read(level, x, y, read_px, read_px)))
    blurred = [ratio < SHARP_RATIO for ratio in ratios if ratio is not None]
    return float(np.mean(blurred)) if blurred else None


def sharpness(window: Pixels) -> float | None:
    """How many times the energy of the edges falls when a square of 64 µm is blurred. It is near 1 if it was already.

    The ratio does not depend on the depth of the stain. A featureless window gives None.
    """
    grey = cv2.cvtColor(window, cv2.COLOR_RGB2GRAY).astype(np.float32)
    sharp = cv2.resize(grey, (WINDOW_PX, WINDOW_PX), interpolation=cv2.INTER_AREA)
    blurred = cv2.GaussianBlur(sharp, (0, 0), REBLUR_PX)
    if blurred.std() < LEAST_CONTRAST:
        return None
    return _edge_energy(sharp) / _edge_energy(blurred)


def _edge_energy(grey: NDArray) -> float:
    return float(np.square(np.diff(grey, axis=0)).sum() + np.square(np.diff(grey, axis=1)).sum())


def _spread_sample(coords: NDArray[np.int64]) -> NDArray[np.int64]:
    """The square root of their number, spread evenly down each of several vertical strips."""
    count = min(MOST_SAMPLES, math.ceil(math.sqrt(len(coords))))
    from_left = coords[np.argsort(coords[:, 0], kind="stable")]
    strips = np.arange(len(coords)) * round(math.sqrt(count)) // len(coords)
    ordered = from_left[np.lexsort((from_left[:, 1], strips))]
    return ordered[((np.arange(count) + 0.5) * len(coords) / count).astype(np.intp)]
