"""A small sketch of a slide's tissue that survives recompression, rescaling, added glass, flips and quarter turns."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.slides.slide import Pixels

PREFIX = "image:"
_WORKING_PX = 384
_TISSUE_PX = 10_000
_CELLS = 28  # along each side of the frame
_BLOCKS = 4
_FRAME_DEVIATIONS = 1.9
_FEWEST_CELLS = 40
_FLAT = 0.1  # grey levels
_LEAST_AGREEMENT = 0.6


def image_signature(overview: Pixels) -> str:
    """The signature of a whole slide at low power, or "" if it has too little texture to tell it from others."""
    full = cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY).astype(np.float32)
    zoom = _WORKING_PX / max(full.shape)
    grey, tissue = _reduced(full, zoom)
    if zoom < 1 and 0 < tissue.sum() < _TISSUE_PX:  # a small biopsy on a large slide
        grey, tissue = _reduced(full, zoom * np.sqrt(_TISSUE_PX / tissue.sum()))
    if tissue.sum() < _FEWEST_CELLS:
        return ""
    return _encoded(grey, tissue) or _encoded(grey, _largest_fragment(tissue))


def _largest_fragment(tissue: NDArray[np.float32]) -> NDArray[np.float32]:
    """Scattered fragments fill too few cells of a frame around them all."""
    _, fragments = cv2.connectedComponents(cv2.dilate(tissue, np.ones((9, 9), np.uint8)).astype(np.uint8))
    largest = np.bincount(fragments[tissue > 0].astype(np.intp)).argmax()
    return tissue * (fragments == largest)


def _encoded(grey: NDArray[np.float32], tissue: NDArray[np.float32]) -> str:
    frame = _frame(tissue)
    # The outline is left out, because sections of different patients can have the same shape.
    inside = cv2.erode(tissue, np.ones((3, 3), np.uint8)).astype(np.float32)
    area = _cells(inside, frame, _CELLS)
    total = _cells(inside * grey, frame, _CELLS)
    local_mean = cv2.blur(total, (3, 3)) / cv2.blur(area, (3, 3)).clip(1e-6)
    contrast = total / area.clip(1e-6) - local_mean
    signs = np.sign(contrast) * ((area > 0.1) & (np.abs(contrast) > _FLAT))
    if np.count_nonzero(signs) < _FEWEST_CELLS:
        return ""
    darkness = _cells(tissue * (255 - grey), frame, _BLOCKS)
    layout = np.rint(255 * darkness / darkness.max()).astype(np.uint8)
    bits = np.packbits([signs > 0, signs < 0])
    return PREFIX + base64.b64encode(layout.tobytes() + bits.tobytes()).decode()


def _reduced(full: NDArray[np.float32], zoom: float) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """A grey image at `zoom`, which never enlarges it, and a mask of what is darker than its glass."""
    size = [max(1, round(length * min(1.0, zoom))) for length in full.shape[::-1]]
    grey = cv2.resize(full, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    smooth = cv2.GaussianBlur(grey, (0, 0), 1.0)
    tissue = (smooth > 20) & (smooth < min(225, np.quantile(smooth, 0.99) - 15))
    return grey, tissue.astype(np.float32)


def _frame(tissue: NDArray[np.float32]) -> NDArray[np.float64]:
    """The corner and the size of a box, each as (x, y). It follows the tissue's moments, which a speck barely moves."""
    places = np.argwhere(tissue)[:, ::-1]
    reach = _FRAME_DEVIATIONS * places.std(0).clip(1)
    return np.array([places.mean(0) - reach, 2 * reach])


def _cells(image: NDArray[np.floating], frame: NDArray[np.float64], count: int) -> NDArray[np.float32]:
    """The means of `image` in [count, count] cells of `frame`."""
    side = max(_WORKING_PX, int(frame[1].max()))
    step = frame[1] / side
    start = frame[0] + step / 2
    to_image = np.array([[step[0], 0, start[0]], [0, step[1], start[1]]])
    framed = cv2.warpAffine(image, to_image, (side, side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return cv2.resize(framed, (count, count), interpolation=cv2.INTER_AREA).astype(np.float32)


def _orientations(square: NDArray[np.float32]) -> NDArray[np.float32]:
    """[8, cells]: `square` in every flip and quarter turn."""
    return np.array([np.rot90(side, turns).ravel() for side in (square, square.T) for turns in range(4)])


@dataclass(frozen=True)
class ImageSketch:
    """A coarse `layout` of the tissue finds candidates, and the `signs` of its fine contrast confirm them."""

    layout: NDArray[np.float32]
    signs: NDArray[np.float32]
    space = "image"
    radius = 0.1
    neighbours = 48

    @classmethod
    def parse(cls, signature: str) -> Self:
        data = np.frombuffer(base64.b64decode(signature.removeprefix(PREFIX)), np.uint8)
        layout = data[: _BLOCKS**2].reshape(_BLOCKS, _BLOCKS).astype(np.float32)
        lighter, darker = np.unpackbits(data[_BLOCKS**2 :]).reshape(2, _CELLS, _CELLS).astype(np.float32)
        signs = lighter - darker
        return cls(layout / np.linalg.norm(layout), signs / np.linalg.norm(signs))

    @property
    def points(self) -> NDArray[np.float32]:
        return self.layout.reshape(1, -1)

    @property
    def queries(self) -> NDArray[np.float32]:
        return _orientations(self.layout)

    @cached_property
    def _turned_signs(self) -> NDArray[np.float32]:
        return _orientations(self.signs)

    def likeness(self, other: Self) -> float:
        return float((self._turned_signs @ other.signs.ravel()).max())

    def resembles(self, other: Self) -> bool:
        return self.likeness(other) >= _LEAST_AGREEMENT
