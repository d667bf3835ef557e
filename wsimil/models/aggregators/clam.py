"""CLAM (Lu et al., 2021): gated attention whose extreme tiles also train a tile classifier per class."""

from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from wsimil.models.aggregators.abmil import Attention
from wsimil.models.aggregators.base import (
    Aggregator,
    BagOutput,
    Bags,
    Probability,
    Shape,
    TileDropout,
    masked_mean,
    masked_softmax,
    precise,
    take_rows,
)


class CLAM(Aggregator):
    """CLAM-SB, with one attention branch. Tile scores are the energies' percentiles within the bag, in (0, 1].

    The true class's tile classifier learns to call the `instances` most attended tiles 1 and as many of the
    least attended 0; a short bag gives half of its tiles to each side. Under `subtyping`, by default when
    no class is normal, the other classes' classifiers learn to call their most attended tiles 0.
    """

    recordable = True
    tuned: ClassVar[dict[str, Any]] = {"width": 256, "hidden": 128}
    paper: ClassVar[dict[str, Any]] = {
        "optimizer": "adam",
        "lr": 2e-4,
        "weight_decay": 1e-5,
        "balance": "sampling",
        "epochs": 200,
        "min_epochs": 50,
        "patience": 20,
    }
    branch_per_class: ClassVar[bool] = False

    def __init__(
        self,
        shape: Shape,
        *,
        width: PositiveInt = 512,
        hidden: PositiveInt = 256,
        dropout: Probability = 0.25,
        instances: PositiveInt = 8,
        instance_loss: Literal["hinge", "ce"] = "hinge",
        bag_weight: Annotated[float, Field(gt=0, le=1)] = 0.7,
        subtyping: bool | None = None,
    ) -> None:
        super().__init__(shape)
        self.instances, self.bag_weight = instances, bag_weight
        self.margin = 1.0 if instance_loss == "hinge" else 0.0  # cross-entropy is the smooth hinge without a margin
        self.subtyping = not shape.has_normal if subtyping is None else subtyping
        self.project = nn.Linear(shape.dim, width)
        self.drop = TileDropout(dropout)
        self.attention = Attention(width, hidden, shape.classes if self.branch_per_class else 1, dropout=dropout)
        self.head = nn.Linear(width, shape.classes)
        self.tile_head = nn.Linear(width, 2 * shape.classes)

    def forward(self, bags: Bags, targets: Tensor | None = None) -> BagOutput:
        tiles = self.drop(self.project(bags.features).relu_())
        energies = precise(self.attention(tiles))
        pooled = masked_softmax(energies, bags.mask[:, None]).to(tiles.dtype) @ tiles
        logits = (pooled * self.head.weight).sum(2) + self.head.bias  # class c reads branch c, or the only one
        energies = energies.detach().expand(-1, self.shape.classes, -1)
        scores = _percentiles(take_rows(energies, logits.argmax(1, keepdim=True))[:, 0], bags.mask)
        if targets is None:
            return BagOutput(logits, scores)
        return BagOutput(logits, scores, (1 - self.bag_weight) * self._tile_loss(tiles, energies, bags.mask, targets))

    def _tile_loss(self, tiles: Tensor, energies: Tensor, mask: Tensor, targets: Tensor) -> Tensor:
        """The mean over bags of log(1 + exp(margin + z_wrong - z_right)), given `energies` [B, C, N]."""
        count, padding = min(self.instances, mask.shape[1]), ~mask[:, None]
        used = torch.arange(count, device=mask.device) < mask.sum(1)[:, None, None] // 2
        odds = precise(self.tile_head(tiles)).unflatten(2, (-1, 2)).diff()[..., 0].mT
        top = odds.gather(2, energies.masked_fill(padding, -torch.inf).topk(count).indices)
        bottom = odds.gather(2, energies.masked_fill(padding, torch.inf).topk(count, largest=False).indices)
        inside = masked_mean(F.softplus(self.margin - top) + F.softplus(self.margin + bottom), used) / 2
        if not self.subtyping:
            return inside.gather(1, targets[:, None]).mean()
        own = torch.arange(self.shape.classes, device=mask.device) == targets[:, None]
        return torch.where(own, inside, masked_mean(F.softplus(self.margin + top), used)).mean()


class MultiBranchCLAM(CLAM):
    """CLAM-MB, with an attention branch per class. Tile scores come from the predicted class's branch."""

    branch_per_class = True


def _percentiles(energies: Tensor, mask: Tensor) -> Tensor:
    """The share of each bag's tiles whose energy is at most this tile's."""
    energies = energies.masked_fill(~mask, torch.inf)
    return torch.searchsorted(energies.sort().values, energies, right=True) / mask.sum(1, keepdim=True)
