"""Running an encoder fast: resizing on its device, and 16-bit weights."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wsimil.models.device import reduced_precision
from wsimil.models.encoder import Encoder
from wsimil.progress import log

MIN_COSINE = 0.999
_PROBE_TILES = 4


class Runner:
    """Encodes batches with a private copy of `encoder`.

    16-bit weights are kept only if the first tiles stay at cosine 0.999 to float32.
    """

    def __init__(self, encoder: Encoder, device: torch.device, batch_size: int | None = None) -> None:
        self.device, self.spec = device, encoder.spec
        self.on_gpu = device.type == "cuda"
        self.batch_size = batch_size or (256 if self.on_gpu else max(4, 2 * torch.get_num_threads()))  # fits the cache
        self.precision: torch.dtype | None = None  # settled by the first batch
        self._encoder = copy.deepcopy(encoder).eval().to(device).to(memory_format=torch.channels_last)
        self._uploads = torch.cuda.Stream(device) if self.on_gpu else None

    def prepare(self, pixels: Tensor, size_px: int) -> Tensor:
        """From tiles as read [N, S, S, 3] to the encoder's input [N, 3, P, P] on the device, both uint8."""
        if self._uploads is not None:
            with torch.cuda.stream(self._uploads):
                pixels = pixels.to(self.device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._uploads)
            pixels.record_stream(torch.cuda.current_stream())
        tiles = pixels.permute(0, 3, 1, 2)
        if size_px < self.spec.input_px:  # or a 40x scan would show more detail than a 20x one
            tiles = resize(tiles, size_px, self.spec.interpolation)
        return resize(tiles, self.spec.input_px, self.spec.interpolation)

    @torch.no_grad()
    def __call__(self, tiles: Tensor) -> Tensor:
        """Features [N, D] in float16, on the device, for at most `batch_size` prepared tiles."""
        if self.precision is None:
            self._settle_precision(tiles[:_PROBE_TILES])
        return self._encoder(tiles).half()

    def _settle_precision(self, tiles: Tensor) -> None:
        self.precision = torch.float32
        if (reduced := reduced_precision(self.device)) is None:
            return
        candidate = copy.deepcopy(self._encoder)
        _reduce(candidate, reduced)
        if self.on_gpu:
            from wsimil.models.swin import streamline  # it needs timm, which a module import would load for all

            streamline(candidate.network)
        expected = self._encoder(tiles)
        try:
            cosine = F.cosine_similarity(candidate(tiles).float(), expected).min().item()
        except RuntimeError as error:  # some networks have a layer that insists on one type
            log.info("Using float32: this encoder does not run in 16 bits (%s)", error)
            return
        if cosine >= MIN_COSINE:
            self._encoder, self.precision = candidate, reduced
        else:
            log.info("Using float32: in 16 bits this encoder's features have cosine %.4f to it", cosine)


def _reduce(encoder: Encoder, dtype: torch.dtype) -> None:
    """Give `encoder` 16-bit weights. bfloat16 cannot tell a pale tile's shades apart, so the stem is spared it."""
    network = encoder.network
    stem = next(module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear))
    stem = getattr(network, "patch_embed", stem)
    original = copy.deepcopy(stem.state_dict())
    network.to(dtype)
    if dtype != torch.bfloat16:
        encoder.input_dtype = dtype
    else:
        stem.float().load_state_dict(original)
        stem.register_forward_hook(lambda _, __, output: tree_map_only(Tensor, lambda part: part.to(dtype), output))


def resize(tiles: Tensor, side: int, interpolation: str) -> Tensor:
    """Resize uint8 tiles [N, 3, S, S] as Pillow does, within rounding."""
    if tiles.shape[-1] == side:
        return tiles
    if tiles.device.type == "cpu":
        return F.interpolate(tiles, (side, side), mode=interpolation, antialias=True)
    return resize_in_float(tiles, side, interpolation)


def resize_in_float(tiles: Tensor, side: int, interpolation: str) -> Tensor:
    """For devices with no uint8 kernel. Pillow rounds between its two passes, and pale tiles' features notice."""
    weights = _resampling(tiles.shape[-1], side, interpolation, tiles.device)
    across = (
        (tiles.to(weights.dtype, memory_format=torch.contiguous_format) @ weights.T).add_(0.5).floor_().clamp_(0, 255)
    )
    return (weights @ across).add_(0.5).floor_().clamp_(0, 255).to(torch.uint8, memory_format=torch.channels_last)


@cache
def _resampling(length: int, side: int, interpolation: str, device: torch.device) -> Tensor:
    """The matrix [side, length] that resizes one axis, which a GPU applies several times faster than its filter."""
    identity = torch.eye(length)[None, None]
    return F.interpolate(identity, (side, length), mode=interpolation, antialias=True)[0, 0].to(device)
