"""How much of a slide is out of focus, estimated from a sample of its tiles."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.slides.slide import Pixels, Slide

FOCUS_MPP = 0.5
WINDOW_PX = 128


def out_of_focus_share(slide: Slide, mpp: float, coords: NDArray[np.int64], side: float) -> float | None:
    """The share of the tiles at `coords` [N, 2] that are blurred, or None if none can be judged.

    `mpp` is the slide's resolution, and `coords` and `side` are in level-0 pixels.
    """
    scale = max(1.0, FOCUS_MPP / mpp)
    level = slide.level_for(scale)
    read_px = round(WINDOW_PX * scale / slide.downsamples[level])
    blurred = []
    for corner in coords[:: max(1, len(coords) // 8)]:
        x, y = np.rint((corner + side / 2) / slide.downsamples[level] - read_px / 2).astype(int).tolist()
        blurred.append(_is_blurred(slide.read(level, x, y, read_px, read_px)))
    return float(np.mean(blurred)) if blurred else None


def _is_blurred(window: Pixels) -> bool:
    grey = cv2.resize(window[..., 1], (WINDOW_PX, WINDOW_PX), interpolation=cv2.INTER_AREA).astype(np.float32)
    smooth = cv2.GaussianBlur(grey, (0, 0), 2)
    return bool((grey - smooth).std() < 0.5 * (smooth - cv2.GaussianBlur(smooth, (0, 0), 4)).std())
