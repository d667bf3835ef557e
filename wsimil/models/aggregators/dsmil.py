"""Dual-stream MIL (Li et al., 2021)."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from wsimil.models.aggregators.base import Aggregator, BagOutput, Bags, Shape, masked_softmax, precise, take_rows


class DSMIL(Aggregator):
    """A linear classifier finds each class's critical tile, and the bag is pooled by likeness to it.

    Half of the loss is the binary cross-entropy of the critical tiles' logits. Tile scores are the
    attention for the predicted class.
    """

    recordable = True
    tuned: ClassVar[dict[str, Any]] = {"loss": "bce", "lr": 2e-3}
    paper: ClassVar[dict[str, Any]] = {
        "optimizer": "adam",
        "lr": 1e-4,
        "beta1": 0.5,
        "beta2": 0.9,
        "weight_decay": 1e-3,
        "schedule": "cosine",
        "min_lr": 5e-6,
        "epochs": 50,
        "loss": "bce",
    }
    bag_weight = 0.5

    def __init__(self, shape: Shape, *, hidden: PositiveInt = 128, value_map: bool = False) -> None:
        super().__init__(shape)
        self.tile_head = nn.Linear(shape.dim, shape.classes)
        self.query = nn.Sequential(nn.Linear(shape.dim, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.Tanh())
        self.value = nn.Sequential(nn.Linear(shape.dim, shape.dim), nn.ReLU()) if value_map else nn.Identity()
        self.head = nn.Linear(shape.classes * shape.dim, shape.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, bags: Bags, targets: Tensor | None = None) -> BagOutput:
        peaks, critical = precise(self.tile_head(bags.features)).masked_fill(~bags.mask[..., None], -torch.inf).max(1)
        queries, values = self.query(bags.features), self.value(bags.features)
        energies = take_rows(queries, critical) @ queries.mT / math.sqrt(queries.shape[2])
        weights = masked_softmax(energies, bags.mask[:, None])
        logits = self.head((weights.to(values.dtype) @ values).flatten(1))
        scores = take_rows(weights, logits.argmax(1, keepdim=True))[:, 0]
        if targets is None:
            return BagOutput(logits, scores)
        one_hot = torch.zeros_like(peaks).scatter(1, targets[:, None], 1.0)
        return BagOutput(logits, scores, (1 - self.bag_weight) * F.binary_cross_entropy_with_logits(peaks, one_hot))
