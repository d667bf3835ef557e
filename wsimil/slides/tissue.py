"""Tell tissue from glass on an overview of a slide."""

import cv2
import numpy as np
from numpy.typing import NDArray


def tissue_mask(overview: NDArray[np.uint8], mpp: float) -> NDArray[np.bool_]:
    """Mark the tissue on `overview` [H, W, 3], an RGB image at `mpp` µm/px."""
    saturation = cv2.medianBlur(cv2.cvtColor(overview, cv2.COLOR_RGB2HSV)[..., 1].copy(), 3)
    otsu, _ = cv2.threshold(saturation, 0, 255, cv2.THRESH_OTSU)
    return np.asarray(saturation > np.clip(otsu, 10, 16))
