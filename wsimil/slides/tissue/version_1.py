"""Tell tissue from glass on an overview of a slide.

A plain Otsu threshold always splits an image in two: it parts pale tissue from dark, and finds tissue on an empty
slide. Here colour is measured against the slide's own glass, and the threshold is held close to that glass's noise.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.slides.tissue.morphology import Pixels, above, closed, filled, opened, shrunk
from wsimil.slides.tissue.version_1_ink import ink_mask

# Levels are of 255.
STAIN_LEVELS = (6, 8)  # the range of Otsu's threshold on quiet glass
DETAIL_LEVEL = 3  # how much darker than its surroundings a membrane or nucleus is, at least
NOISE_LEVEL = 5  # more than this is the texture of tissue, not a scanner's noise
UNSCANNED_LEVEL = 253

GAP_UM = 40  # narrower gaps are part of the tissue
HOLE_UM = 200  # and so are smaller holes: fat cells, lumens
LINE_UM = 72  # a narrower unstained thing is dust, a scratch or the coverslip's edge
BLOCK_PX = 4  # glass is looked for in means of such blocks, where noise has averaged out


def tissue_mask(overview: NDArray[np.uint8], mpp: float) -> NDArray[np.bool_]:
    """Mark the tissue on `overview` [H, W, 3], an RGB image at `mpp` µm/px whose unscanned areas are white.

    Tissue is whatever differs from the glass in colour, or has fine dark detail over an area, and is not pen ink.
    """
    blocks = shrunk(overview, BLOCK_PX)
    if _is_dark_field(blocks):
        raise SlideError("the slide is dark, as fluorescence scans are", "wsimil reads brightfield slides only")
    glass = _find_glass(blocks)
    colour = np.median(blocks[glass], axis=0) if glass.any() else np.full(3, 255.0)
    balanced = cv2.transform(overview, np.diag(255 / colour))
    gain = 255 / colour.max()  # brightening a dim scan magnifies its JPEG artefacts too
    stained, detail = _stained(balanced, glass, gain), _detail(balanced, glass, gain, mpp)
    clean = ~ink_mask(balanced, stained, mpp)
    solid = filled(closed((stained | detail) & clean, GAP_UM, mpp), HOLE_UM, mpp)
    tissue = opened(solid, LINE_UM, mpp) | closed(stained, GAP_UM, mpp)
    return (tissue & clean) > 0


def _extremes(image: Pixels) -> tuple[Pixels, Pixels]:
    """Each pixel's darkest and brightest channel."""
    red, green, blue = cv2.split(image)
    return cv2.min(cv2.min(red, green), blue), cv2.max(cv2.max(red, green), blue)


def _find_glass(blocks: Pixels) -> NDArray[np.bool_]:
    """Mark the brightest of the even, nearly colourless blocks: none if the slide is all tissue or its glass white."""
    low, high = _extremes(blocks)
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


def _noise(signal: Pixels, glass: NDArray[np.bool_]) -> float:
    """The usual level of `signal` on the glass."""
    samples = signal[::BLOCK_PX, ::BLOCK_PX][: glass.shape[0], : glass.shape[1]][glass]
    return min(float(samples.mean()), NOISE_LEVEL) if samples.size else 0.0


def _stained(balanced: Pixels, glass: NDArray[np.bool_], gain: float) -> Pixels:
    """Otsu's threshold on chroma, which shadows, vignetting and black borders lack."""
    low, high = _extremes(cv2.medianBlur(balanced, 3))
    chroma = cv2.subtract(high, low)
    otsu, _ = cv2.threshold(chroma[::BLOCK_PX, ::BLOCK_PX], 0, 255, cv2.THRESH_OTSU)
    return above(chroma, gain * np.clip(otsu / gain, *STAIN_LEVELS) + 2 * _noise(chroma, glass))


def _detail(balanced: Pixels, glass: NDArray[np.bool_], gain: float, mpp: float) -> Pixels:
    """Thin dark things, such as the membranes of fat. A step or a slope in brightness is not one."""
    grey = cv2.GaussianBlur(cv2.cvtColor(balanced, cv2.COLOR_RGB2GRAY), (3, 3), 0)
    depth = cv2.subtract(closed(grey, GAP_UM, mpp), grey)
    return above(depth, gain * DETAIL_LEVEL + 4 * _noise(depth, glass))


def _is_dark_field(blocks: Pixels) -> bool:
    """Whether this is a fluorescence scan: dark nearly everywhere that was scanned, with no glass beside it."""
    low, high = _extremes(blocks[::2, ::2])
    scanned = low < UNSCANNED_LEVEL
    if scanned.mean() < 0.5:
        return False
    return bool(np.median(high[scanned]) < 50 and np.percentile(low[scanned], 98) < 100)
