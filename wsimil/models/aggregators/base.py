"""What every aggregator takes and returns."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

Probability = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Shape:
    """The problem that an aggregator is built for."""

    dim: int
    classes: int
    has_normal: bool = True  # class 0 is the normal class
    selected: int | None = None  # 2K, when bags are selections in rank order


class Bags(NamedTuple):
    """A batch of bags. Each has at least one tile, and its padding comes last and is finite."""

    features: Tensor  # [B, N, D]
    mask: Tensor  # [B, N], true on real tiles
    grid: Tensor  # [B, N, 2], each tile's column and row


class BagOutput(NamedTuple):
    logits: Tensor  # [B, C]
    scores: Tensor  # [B, N], higher where the model looks; undefined on padding
    aux_loss: Tensor | float = 0.0


class Aggregator(nn.Module):
    """Maps `Bags` to a `BagOutput` that, in evaluation, depends on neither padding nor batch companions.

    A subclass's keyword-only arguments are its `--set` options, and default to the published architecture.
    Training minimises `bag_weight` x the loss on the logits + `aux_loss`.
    """

    uses_selection: ClassVar[bool] = False
    paper: ClassVar[dict[str, Any]] = {}  # `TrainSpec` fields and options under `--recipe paper`
    tuned: ClassVar[dict[str, Any]] = {}  # the same, by default
    bag_weight: float = 1.0

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, bags: Bags, targets: Tensor | None = None) -> BagOutput:
        """`targets` [B] is given in training alone, and may shape nothing but `aux_loss`."""
        raise NotImplementedError


def masked_softmax(energies: Tensor, mask: Tensor) -> Tensor:
    """Softmax over the last axis in float32, with no weight where `mask` is false."""
    return energies.float().masked_fill(~mask, -torch.inf).softmax(-1)


def suspicion(logits: Tensor, has_normal: bool) -> Tensor:
    """Rank tiles by their class `logits` [..., C] without a label, as log-odds.

    The odds are those of 1 - P(normal), or of the likeliest class when no class is normal.
    """
    if not has_normal:
        logits = logits.sort(-1, descending=True).values
    odds = logits[..., 1:].logsumexp(-1) - logits[..., 0]
    return odds if has_normal else -odds
