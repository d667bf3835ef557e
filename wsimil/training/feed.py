"""Feeding bags to a model: from the device while they fit there, and from their files when they do not."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wsimil.cohort.cohort import Cohort
from wsimil.cohort.selection import select_rows
from wsimil.machine import memory_bytes
from wsimil.models.aggregators.base import Bags
from wsimil.specs import SelectSpec
from wsimil.store.keys import Method
from wsimil.store.slide_file import SlideFile

_RESIDENT_SHARE = 0.4
# Padded tiles in one forward pass, unless a single bag has more. A CPU gains nothing by padding large bags.
_BATCH_TILES = {"cpu": 8192, "cuda": 65536}


class Tiles(NamedTuple):
    """One bag: float16 features [N, D], each tile's column and row [N, 2] and, in a selection, its score [N]."""

    features: Tensor
    grid: Tensor
    suspicion: Tensor | None = None

    def to(self, device: torch.device) -> "Tiles":
        return Tiles(self.features.to(device), self.grid.to(device), self.suspicion)

    def thinned(self, dropout: float) -> "Tiles":
        """Without a random share of its tiles. The rest keep their order."""
        if not dropout:
            return self
        count = len(self.features)
        rows = torch.randperm(count, device=self.features.device)[: math.ceil(count * (1 - dropout))].sort().values
        return Tiles(self.features[rows], self.grid[rows], None if self.suspicion is None else self.suspicion[rows])

    def select(self, scores: NDArray[np.float32], spec: SelectSpec, bag: str) -> "Tiles":
        """The selection that `scores` [N] give, in rank order."""
        rows = select_rows(scores, spec, bag)
        index, kept = (torch.from_numpy(part).to(self.features.device) for part in (rows, scores[rows]))
        return Tiles(self.features[index], self.grid[index], kept)


def read_bag(files: Sequence[SlideFile], features: Method) -> Tiles:
    results = [(file, file.require(features)) for file in files]
    parts = [(file.read(result, "features"), file.read(file.tiles_of(result), "grid")) for file, result in results]
    return Tiles(*(torch.from_numpy(np.concatenate(a) if len(a) > 1 else a[0]) for a in zip(*parts, strict=True)))


class BagSource:
    """Bags by index, on `device`. Each is loaded once and kept, until `share` of the memory is taken."""

    def __init__(self, load: Callable[[int], Tiles], device: torch.device, share: float = _RESIDENT_SHARE) -> None:
        self._load, self.device = load, device
        self._resident: dict[int, Tiles] = {}
        self._room = share * (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_bytes())

    @classmethod
    def of(cls, cohort: Cohort, features: Method, device: torch.device) -> "BagSource":
        return cls(lambda index: read_bag(cohort.bags[index].files, features), device)

    def __getitem__(self, index: int) -> Tiles:
        if index in self._resident:
            return self._resident[index]
        tiles = self._load(index).to(self.device)
        if tiles.features.nbytes <= self._room:
            self._room -= tiles.features.nbytes
            self._resident[index] = tiles
        return tiles

    def map(self, change: Callable[[int, Tiles], Tiles]) -> "BagSource":
        return BagSource(lambda index: change(index, self[index]), self.device, _RESIDENT_SHARE / 2)


def collate(bags: Sequence[Tiles]) -> Bags:
    fields = (list(parts) for parts in zip(*bags, strict=True) if parts[0] is not None)
    features, *rest = (pad_sequence(parts, batch_first=True) if len(bags) > 1 else parts[0][None] for parts in fields)
    lengths = torch.tensor([len(bag.features) for bag in bags]).to(features.device, non_blocking=True)
    return Bags(features, torch.arange(features.shape[1], device=features.device) < lengths[:, None], *rest)


def batches(bags: Iterable[Tiles]) -> Iterator[Bags]:
    """`bags` in their order, in as few padded batches as keep memory bounded."""
    batch: list[Tiles] = []
    longest = 0
    for bag in bags:
        if batch and (len(batch) + 1) * max(longest, len(bag.features)) > _BATCH_TILES[bag.features.device.type]:
            yield collate(batch)
            batch, longest = [], 0
        batch.append(bag)
        longest = max(longest, len(bag.features))
    if batch:
        yield collate(batch)
