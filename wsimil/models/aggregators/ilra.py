"""ILRA-MIL (Xiang and Zhang, 2023): tiles exchange information through a few learned latent vectors."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from wsimil.models.aggregators.base import Aggregator, BagOutput, Bags, Shape, masked_softmax, require_heads


class CrossAttention(nn.Module):
    """The layers of M(A, B): q = Lin A, o = LN(q + MHA(q, Lin B, Lin B)), LN(o + ReLU(Lin o)) * SiLU(Lin A).

    One side is always short, and each subclass evaluates M in the order that is cheapest for it.
    """

    def __init__(self, query_dim: int, token_dim: int, width: int, heads: int, gated: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(query_dim, width)
        self.key, self.value = (nn.Linear(token_dim, width) for _ in range(2))
        self.inner_query, self.inner_key, self.inner_value, self.out, self.feed = (
            nn.Linear(width, width) for _ in range(5)
        )
        self.attended_norm, self.fed_norm = (nn.LayerNorm(width) for _ in range(2))
        self.gate = nn.Linear(query_dim, width) if gated else None

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _finish(self, source: Tensor, queries: Tensor, attended: Tensor) -> Tensor:
        mixed = self.attended_norm(queries + self.out(attended))
        mixed = self.fed_norm(mixed + self.feed(mixed).relu())
        return mixed if self.gate is None else mixed * F.silu(self.gate(source))


class Summarize(CrossAttention):
    """M(latents, tiles). The key maps act on the queries and the value maps after pooling, never on a tile.

    That is exact: the weights sum to one, and the keys' biases cancel in the softmax.
    """

    def forward(self, latents: Tensor, tiles: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Attend from `latents` [1, R, W] to `tiles` [B, N, D], giving [B, R, W] and the weights [B, heads x R, N]."""
        queries = self.query(latents)
        probes = self._by_head(self.inner_query(queries)) @ self.inner_key.weight.unflatten(0, (self.heads, -1))
        probes = probes.flatten(0, 2) @ self.key.weight / math.sqrt(queries.shape[2] // self.heads)
        weights = masked_softmax(F.linear(tiles, probes).mT, mask[:, None])
        pooled = self.value(weights.to(tiles.dtype) @ tiles).unflatten(1, (self.heads, -1))
        attended = torch.einsum("bhrw,hdw->brhd", pooled, self.inner_value.weight.unflatten(0, (self.heads, -1)))
        return self._finish(latents, queries, attended.flatten(2) + self.inner_value.bias), weights


class Broadcast(CrossAttention):
    """M(tiles, latents). A single latent gets all of every tile's attention, which is then not computed."""

    def forward(self, tiles: Tensor, latents: Tensor) -> Tensor:
        queries, attended = self.query(tiles), self.inner_value(self.value(latents))
        if latents.shape[1] > 1:
            q, k, v = map(self._by_head, (self.inner_query(queries), self.inner_key(self.key(latents)), attended))
            attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self._finish(tiles, queries, attended)


class LowRankBlock(nn.Module):
    """Maps tiles X to M(X, M(R, X)), for `rank` learned latents R."""

    def __init__(self, dim: int, width: int, heads: int, rank: int) -> None:
        super().__init__()
        self.latents = nn.Parameter(nn.init.xavier_normal_(torch.empty(rank, width)))
        self.summarize = Summarize(width, dim, width, heads)
        self.broadcast = Broadcast(dim, width, width, heads)

    def forward(self, tiles: Tensor, mask: Tensor) -> Tensor:
        summary, _ = self.summarize(self.latents[None], tiles, mask)
        return self.broadcast(tiles, summary)


class ILRA(Aggregator):
    """Low-rank blocks, then pooling by one learned query. Tile scores are its weights, averaged over heads."""

    recordable = True
    tuned: ClassVar[dict[str, Any]] = {
        "width": 128,
        "heads": 4,
        "depth": 1,
        "open_gates": True,
        "lr": 3e-4,
        "batch_size": 8,
        "epochs": 15,
    }
    paper: ClassVar[dict[str, Any]] = {
        "optimizer": "adam",
        "lr": 1e-4,
        "weight_decay": 0.0,
        "schedule": "cosine",
        "epochs": 100,
    }

    def __init__(
        self,
        shape: Shape,
        *,
        width: PositiveInt = 256,
        heads: PositiveInt = 8,
        depth: PositiveInt = 2,
        rank: PositiveInt = 1,
        open_gates: bool = False,
    ) -> None:
        super().__init__(shape)
        require_heads(width, heads)
        self.blocks = nn.ModuleList(
            LowRankBlock(dim, width, heads, rank) for dim in [shape.dim] + [width] * (depth - 1)
        )
        self.token = nn.Parameter(nn.init.xavier_normal_(torch.empty(1, width)))
        self.pool = Summarize(width, width, width, heads, gated=False)
        self.head = nn.Linear(width, shape.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
        for layer in self.modules() if open_gates else ():  # random gates scramble what a small cohort can teach
            if isinstance(layer, CrossAttention) and layer.gate is not None:
                nn.init.zeros_(layer.gate.weight)
                nn.init.ones_(layer.gate.bias)

    def forward(self, bags: Bags, targets: Tensor | None = None) -> BagOutput:
        tiles = bags.features
        for block in self.blocks:
            tiles = block(tiles, bags.mask)
        pooled, weights = self.pool(self.token[None], tiles, bags.mask)
        return BagOutput(self.head(pooled[:, 0]), weights.mean(1))
