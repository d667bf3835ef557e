"""A slide as OpenSlide, or failing that another library, reads it: the reference for every faster path."""

from pathlib import Path
from typing import Self

import numpy as np
import openslide
from numpy.typing import NDArray
from PIL import Image

from wsimil.errors import SlideError
from wsimil.slides.opening import open_handle
from wsimil.slides.tiff import Tiff

Pixels = NDArray[np.uint8]

MPP_RANGE = (0.05, 40.0)  # 600 dpi, the finest of the usual placeholders, is 42
_LEVEL_SLACK = 1.03  # a nominal 4x level may report 4.0034
_MPP_FIX = "pass --slide-mpp, e.g. 0.25 for a 40x scan"


class Slide:
    """An open slide. Reads are thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle = open_handle(path)
        self.properties = dict(self._handle.properties)
        self.sizes: tuple[tuple[int, int], ...] = self._handle.level_dimensions
        self.downsamples: tuple[float, ...] = self._handle.level_downsamples
        self.width, self.height = self.sizes[0]
        self.background = tuple(bytes.fromhex(self.properties.get("openslide.background-color", "FFFFFF")))
        self.corrections: tuple[str, ...] = ()
        self.scenes = self._handle.scenes if isinstance(self._handle, Tiff) else 1  # only the largest is read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.close()

    def recorded_mpp(self) -> float:
        """The file's own µm/px at level 0, if it is believable."""
        x, y = (float(self.properties.get(f"openslide.mpp-{axis}", "nan")) for axis in "xy")
        if np.isnan([x, y]).any():
            raise SlideError(f"{self.path.name} records no resolution", _MPP_FIX)
        if not all(MPP_RANGE[0] <= mpp <= MPP_RANGE[1] for mpp in (x, y)) or abs(x / y - 1) > 0.02:
            raise SlideError(f"{self.path.name} records an absurd resolution, {x:.4g} x {y:.4g} µm/px", _MPP_FIX)
        return (x + y) / 2

    def level_for(self, downsample: float) -> int:
        """The coarsest level with the detail of `downsample`."""
        return max((i for i, d in enumerate(self.downsamples) if d <= downsample * _LEVEL_SLACK), default=0)

    def cached_rows(self, level: int) -> int | None:
        """If the level is stored in strips as wide as itself, how many rows stay decoded between reads."""
        return self._handle.levels[level].cached_rows if isinstance(self._handle, Tiff) else None

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """RGB pixels [height, width, 3] at (x, y) in `level`'s own pixels. Unscanned areas are background."""
        origin = (round(x * self.downsamples[level]), round(y * self.downsamples[level]))
        try:
            image = self._handle.read_region(origin, level, (width, height))
        except openslide.OpenSlideError as error:
            raise SlideError(
                f"{self.path.name} has a damaged tile near x={origin[0]}, y={origin[1]} ({error})",
                "copy the file again, or rescan the slide",
            ) from None
        if image.getchannel("A").getextrema() == (255, 255):
            return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(height, width, 3)
        flat = Image.new("RGB", image.size, self.background)
        flat.paste(image, mask=image)
        return np.asarray(flat)
