"""Measuring an overview against the slide's own glass.

A plain Otsu threshold always splits an image in two: it parts pale tissue from dark, and finds tissue on an empty
slide. Here colour is balanced to the glass, and thresholds are held close to that glass's noise.

Every version of the detector uses these measures, so a change to them changes the tiles of stored models.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.slides.tissue.morphology import Pixels, above, shrunk

# Levels are of 255.
STAIN_LEVELS = (6, 8)  # the range of Otsu's threshold on quiet glass
NOISE_LEVEL = 5  # more than this is the texture of tissue, not a scanner's noise
UNSCANNED_LEVEL = 253

BLOCK_PX = 4  # glass is looked for in means of such blocks, where noise has averaged out


class Balanced:
    """An RGB overview [H, W, 3] whose glass has been made white. Its unscanned areas must be white already."""

    def __init__(self, overview: Pixels) -> None:
        blocks = shrunk(overview, BLOCK_PX)
        if is_dark_field(blocks):
            raise SlideError("the slide is dark, as fluorescence scans are", "wsimil reads brightfield slides only")
        self._glass = _find_glass(blocks)
        self._overview = overview
        self._colour = np.median(blocks[self._glass], axis=0) if self._glass.any() else np.full(3, 255.0)
        self.pixels = self.with_glass_at(255)
        self.gain = 255 / self._colour.max()  # brightening a dim scan magnifies its JPEG artefacts too

    def with_glass_at(self, level: int) -> Pixels:
        """The overview with neutral glass of this `level`. Below 255, what is brighter than glass is not clipped."""
        return cv2.transform(self._overview, np.diag(level / self._colour))

    def noise(self, signal: Pixels) -> float:
        """The usual level of `signal` [H, W] on the glass."""
        rows, columns = self._glass.shape
        samples = signal[::BLOCK_PX, ::BLOCK_PX][:rows, :columns][self._glass]
        return min(float(samples.mean()), NOISE_LEVEL) if samples.size else 0.0

    def stained(self) -> Pixels:
        """Otsu's threshold on chroma, which shadows, vignetting and black borders lack."""
        low, high = extremes(cv2.medianBlur(self.pixels, 3))
        chroma = cv2.subtract(high, low)
        otsu, _ = cv2.threshold(chroma[::BLOCK_PX, ::BLOCK_PX], 0, 255, cv2.THRESH_OTSU)
        return above(chroma, self.gain * np.clip(otsu / self.gain, *STAIN_LEVELS) + 2 * self.noise(chroma))


def extremes(image: Pixels) -> tuple[Pixels, Pixels]:
    """Each pixel's darkest and brightest channel."""
    red, green, blue = cv2.split(image)
    return cv2.min(cv2.min(red, green), blue), cv2.max(cv2.max(red, green), blue)


def is_dark_field(blocks: Pixels) -> bool:
    """Whether this is a fluorescence scan: dark nearly everywhere that was scanned, with no glass beside it."""
    low, high = extremes(blocks[::2, ::2])
    scanned = low < UNSCANNED_LEVEL
    if scanned.mean() < 0.5:
        return False
    return bool(np.median(high[scanned]) < 50 and np.percentile(low[scanned], 98) < 100)


def _find_glass(blocks: Pixels) -> NDArray[np.bool_]:
    """Mark the brightest of the even, nearly colourless blocks: none if the slide is all tissue or its glass white."""
    low, high = extremes(blocks)
    spread = cv2.morphologyEx(low, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    even = cv2.dilate(spread, np.ones((7, 7), np.uint8)) <= 6  # pale tissue is even here and there, but not for long
    white = low >= UNSCANNED_LEVEL
    # Glass is allowed less of eosin's pink than of other tints, and least where the white could be the glass.
    pink_limit = 0.06 if white.mean() > 0.05 else 0.12
    tint_limit = np.where(blocks[..., 1] == low, np.float32(pink_limit), np.float32(0.15))
    bare = even & ~white & (low >= 100) & (high - low <= tint_limit * high)
    if bare.sum() < max(4, 0.002 * bare.size):
        return np.zeros_like(bare)
    return bare & (low >= np.percentile(low[bare], 97) - 8)
