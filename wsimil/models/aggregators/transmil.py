"""TransMIL (Shao et al., 2021): two layers of Nyström attention around a convolutional position code."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from wsimil.models.aggregators.base import (
    Aggregator,
    BagOutput,
    Bags,
    Probability,
    Shape,
    precise,
    require_heads,
    take_rows,
)

_INVERSE_STEPS = 6
_TAPS = 33
_LANDMARKS_AT_ONCE = 64  # bounds the memory of an explicit [landmarks, tokens] attention


class Factors(NamedTuple):
    """Per head: tokens [B, heads, L, d], with zeros in front, and their landmarks [B, heads, M, d]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    query_marks: Tensor
    key_marks: Tensor
    inverse: Tensor  # [B, heads, M, M]
    token_bias: Tensor  # [1, L], the log of how many tokens each stands for
    mark_bias: Tensor  # [1, M], the same for landmarks


class Nystrom(nn.Module):
    """The layers of h + Nys(LN h), with Nys = Lin(softmax(Q K~') pinv(softmax(Q~ K~')) softmax(Q~ K') V + conv V).

    The method pads the front with zeros to a multiple of `landmarks`, and Q~, K~ are the means of that
    many segments. All-zero segments are identical, so one stands for them all, counted that many times.
    The result is the same, but a short bag inverts a matrix of its own size instead of a 256 x 256 one.
    """

    def __init__(self, width: int, heads: int, landmarks: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.landmarks = heads, landmarks
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.conv = nn.Conv2d(heads, heads, (_TAPS, 1), padding=(_TAPS // 2, 0), groups=heads, bias=False)
        self.out = nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)

    def _factors(self, tokens: Tensor) -> Factors:
        segment = math.ceil(tokens.shape[1] / self.landmarks)
        empty, spare = divmod(segment * self.landmarks - tokens.shape[1], segment)
        projected = precise(self.qkv(F.pad(self.norm(tokens), (0, 0, spare + segment * (empty > 0), 0))))
        queries, keys, values = projected.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query_marks, key_marks = (part.unflatten(2, (-1, segment)).mean(3) for part in (queries, keys))
        counts = F.pad(keys.new_ones(1, key_marks.shape[2] - 1), (1, 0), value=max(empty, 1))
        bias = counts.log()
        with _full_precision(tokens):
            inverse = _pseudo_inverse(_attention(query_marks, key_marks, bias), counts)
        return Factors(queries, keys, values, query_marks, key_marks, inverse, bias.repeat_interleave(segment, 1), bias)

    def _finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        return tokens + self.drop(self.out(attended.transpose(1, 2).flatten(2)))


class TokenLayer(Nystrom):
    """Updates every token [B, L, W]."""

    def forward(self, tokens: Tensor) -> Tensor:
        count, parts = tokens.shape[1], self._factors(tokens)
        with _full_precision(tokens):
            pooled = parts.inverse @ F.scaled_dot_product_attention(
                parts.query_marks, parts.keys, parts.values, parts.token_bias
            )
            attended = F.scaled_dot_product_attention(
                parts.queries[:, :, -count:], parts.key_marks, pooled, parts.mark_bias
            )
        return self._finish(tokens, attended + self.conv(parts.values[:, :, -count:]))


class ClassLayer(Nystrom):
    """Updates only the class token, giving [B, W] and its attention to the other tokens [B, L - 1]."""

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        count, parts = tokens.shape[1], self._factors(tokens)
        with _full_precision(tokens):
            mixture = _attention(parts.queries[:, :, -count, None], parts.key_marks, parts.mark_bias) @ parts.inverse
            chunks = zip(
                mixture.split(_LANDMARKS_AT_ONCE, 3), parts.query_marks.split(_LANDMARKS_AT_ONCE, 2), strict=True
            )
            weights = torch.stack([mix @ _attention(marks, parts.keys, parts.token_bias) for mix, marks in chunks]).sum(
                0
            )
            attended = weights @ parts.values
        local = self.conv(parts.values[:, :, -count:][:, :, : _TAPS // 2 + 1])[:, :, :1]
        return self._finish(tokens[:, :1], attended + local)[:, 0], weights[:, :, 0, 1 - count :].mean(1)


class PositionCode(nn.Module):
    """Adds depthwise 7 x 7, 5 x 5 and 3 x 3 convolutions of the tiles laid on a square, summed as one kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.large, self.medium, self.small = (nn.Conv2d(width, width, size, groups=width) for size in (7, 5, 3))

    def forward(self, tiles: Tensor) -> Tensor:
        kernel = self.large.weight + F.pad(self.medium.weight, [1] * 4) + F.pad(self.small.weight, [2] * 4)
        bias = torch.stack([layer.get_parameter("bias") for layer in self.children()]).sum(0)
        grid = tiles.unflatten(1, (math.isqrt(tiles.shape[1]), -1)).permute(0, 3, 1, 2)
        return tiles + F.conv2d(grid, kernel, bias, padding=3, groups=len(kernel)).permute(0, 2, 3, 1).flatten(1, 2)


class TransMIL(Aggregator):
    """Repeats a bag's first tiles to fill a square, and classifies a class token put before them.

    The square and the landmarks depend on the bag's length, so only bags that fill equal squares run together.
    Tile scores are the class token's last attention, averaged over heads and summed over a tile's copies;
    being an approximation, it can dip below zero.
    """

    tuned: ClassVar[dict[str, Any]] = {"width": 128, "heads": 4, "landmarks": 32, "lr": 3e-4, "epochs": 12}
    paper: ClassVar[dict[str, Any]] = {
        "optimizer": "lookahead-radam",
        "lr": 2e-4,
        "weight_decay": 1e-5,
        "batch_size": 2,
        "epochs": 200,
        "patience": 10,
    }

    def __init__(
        self,
        shape: Shape,
        *,
        width: PositiveInt = 512,
        heads: PositiveInt = 8,
        landmarks: PositiveInt = 256,
        dropout: Probability = 0.1,
    ) -> None:
        super().__init__(shape)
        require_heads(width, heads)
        self.project = nn.Linear(shape.dim, width)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.first = TokenLayer(width, heads, landmarks, dropout)
        self.position = PositionCode(width)
        self.last = ClassLayer(width, heads, landmarks, dropout)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, shape.classes)

    def forward(self, bags: Bags, targets: Tensor | None = None) -> BagOutput:
        lengths = bags.mask.sum(1, keepdim=True)
        sides = [math.ceil(math.sqrt(length)) for length in lengths[:, 0].tolist()]
        outputs: dict[int, tuple[Tensor, Tensor]] = {}
        for side in sorted(set(sides)):
            rows = [row for row, other in enumerate(sides) if other == side]
            sources = torch.arange(side**2, device=lengths.device) % lengths[rows]
            tokens, weights = self._encode(self.project(take_rows(bags.features[rows, : side**2], sources)).relu())
            scores = weights.new_zeros(len(rows), bags.mask.shape[1]).scatter_add(1, sources, weights)
            outputs.update(zip(rows, zip(tokens, scores, strict=True), strict=True))
        tokens, scores = (torch.stack([outputs[row][part] for row in range(len(sides))]) for part in range(2))
        return BagOutput(self.head(self.norm(tokens)), scores)

    def _encode(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.first(torch.cat([self.token.expand(len(tiles), 1, -1), tiles], 1))
        tokens = torch.cat([tokens[:, :1], self.position(tokens[:, 1:])], 1)
        return self.last(tokens)


def _full_precision(like: Tensor) -> torch.autocast:
    """The pseudo-inverse amplifies rounding a thousandfold, so it and its neighbours stay out of autocast."""
    return torch.autocast(like.device.type, enabled=False)


def _attention(queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    return (queries / math.sqrt(keys.shape[3]) @ keys.mT + bias).softmax(3)


def _pseudo_inverse(matrix: Tensor, counts: Tensor) -> Tensor:
    """Iterate Z <- Z (13 - AZ (15 - AZ (7 - AZ))) / 4 from Z = A' / (|A|_1 |A|_inf), with the norms per bag.

    Landmark j of `matrix` [B, heads, M, M] stands for `counts[0, j]` equal ones, whose columns it sums. Products
    keep that form, and transposing moves the counts back to the columns. Rows sum to one, so |A|_inf = 1.
    """
    transposed = matrix.mT * (counts / counts.mT)
    inverse = (transposed / transposed.sum(3, keepdim=True).amax((1, 2), keepdim=True)).flatten(0, 1)
    flat = matrix.flatten(0, 1)
    for _ in range(_INVERSE_STEPS):
        product = flat @ inverse
        inner = torch.baddbmm(product, product, product, beta=7, alpha=-1)
        inner = torch.baddbmm(product, product, inner, beta=15, alpha=-1)
        inverse = torch.baddbmm(inverse, inverse, inner, beta=13 / 4, alpha=-1 / 4)
    return inverse.view_as(matrix)
