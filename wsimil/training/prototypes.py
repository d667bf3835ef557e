"""A first guess at what a small lesion looks like: outlying tiles that recur in other slides of the same class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wsimil.training.crossfit import TrainingBags

_CANDIDATES_PER_BAG = 32
_MOST_CANDIDATE_BAGS = 64  # of each class
_PROTOTYPES = 12
_PROTOTYPES_PER_BAG = 2
_BAGS_AT_ONCE = 32


def prototype_directions(outliers: Tensor, real: Tensor, bags: TrainingBags) -> Tensor:
    """For every inner head and class, the mean of the best prototypes: [INNER_FOLDS + 1, C, D], and 0 for class 0.

    `outliers` [N, P, D] are each bag's whitened tiles, the most outlying first, and `real` [N, P] is false on
    padding. A candidate is as good as the AUC with which its best cosine match in each bag tells its class from
    the normal one, among other patients.
    """
    tiles = F.normalize(outliers, dim=2)
    directions = tiles.new_zeros(len(bags.seen), bags.classes, tiles.shape[2])
    for label in range(1, bags.classes):
        owners = (bags.labels == label).nonzero()[:, 0]
        if not len(owners):
            continue
        owners = owners[:: -(-len(owners) // _MOST_CANDIDATE_BAGS)]
        candidates = tiles[owners, :_CANDIDATES_PER_BAG]
        order = _best_matches(candidates, tiles, real).argsort(dim=2, stable=True)
        other_patient = bags.groups[owners, None] != bags.groups
        for head, seen in enumerate(bags.seen):
            counted = other_patient & seen
            merit = _auc(order, counted & (bags.labels == label), counted & (bags.labels == 0))
            usable = real[owners, :_CANDIDATES_PER_BAG] & seen[owners, None]
            directions[head, label] = _best_mean(candidates, merit.masked_fill(~usable, -torch.inf))
    return directions


def _best_matches(candidates: Tensor, tiles: Tensor, real: Tensor) -> Tensor:
    """The highest cosine [M, K, N] of `candidates` [M, K, D] with any of each bag's `tiles` [N, P, D]."""
    columns = candidates.flatten(0, 1).T
    matches = []
    for part, part_real in zip(tiles.split(_BAGS_AT_ONCE), real.split(_BAGS_AT_ONCE), strict=True):
        matches.append((part @ columns).masked_fill_(~part_real[..., None], -1).amax(1))
    return torch.cat(matches).T.unflatten(0, candidates.shape[:2])


def _auc(order: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """[M, K]: how often a `positive` [M, N] bag comes after a `negative` one in each `order` [M, K, N] of the bags."""
    pairs = (positive.sum(1) * negative.sum(1)).clamp(min=1)
    negatives_before = negative.float()[:, None].expand_as(order).gather(2, order).cumsum(2)
    wins = (positive.float()[:, None].expand_as(order).gather(2, order) * negatives_before).sum(2)
    return wins / pairs[:, None]


def _best_mean(candidates: Tensor, merit: Tensor) -> Tensor:
    """The direction [D] of the `candidates` [M, K, D] with the highest `merit` [M, K], few of them from any one bag."""
    per_bag = merit.topk(min(_PROTOTYPES_PER_BAG, merit.shape[1]), dim=1)
    shortlist = candidates.take_along_dim(per_bag.indices[..., None], dim=1).flatten(0, 1)
    best = per_bag.values.flatten().topk(min(_PROTOTYPES, len(shortlist)))
    return F.normalize(shortlist[best.indices[best.values.isfinite()]].sum(0), dim=0)
