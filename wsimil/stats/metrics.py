"""Classification metrics, each written once as a function of row weights.

`weights` [N, B] says how often each of N rows occurs in each of B resamples; one column of ones is the
cohort itself. Sorting happens once, so a bootstrap costs only sums.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def measure(labels: ArrayLike, probabilities: ArrayLike) -> dict[str, float]:
    """Give auc, accuracy, balanced_accuracy, f1 and, beyond two classes, auc_micro.

    `labels` is [N] and `probabilities` [N, C], or [S, N, C] for the mean over S training seeds. Macro means
    leave out classes absent from `labels`. What is undefined is nan, as is everything about non-finite output.
    """
    return Metrics(labels, probabilities).unweighted()


def auc(positive: ArrayLike, scores: ArrayLike) -> float:
    """The chance that a positive outscores a negative, a tie counting half; nan without both.

    It sorts values and builds no weights, so that tens of millions of tiles are affordable.
    """
    positive, scores = np.asarray(positive, dtype=bool), np.asarray(scores)
    if positive.all() or not positive.any() or np.isnan(scores).any():
        return math.nan
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    beaten, beaten_or_tied = _standing(positives, negatives)
    return (int(beaten.sum()) + int(beaten_or_tied.sum())) / (2 * len(positives) * len(negatives))


def harmonic(metrics: dict[str, float]) -> float:
    """The harmonic mean of those of accuracy, auc and f1 that are defined: NcIEMIL's choice of epoch."""
    values = [metrics[name] for name in ("accuracy", "auc", "f1") if not math.isnan(metrics.get(name, math.nan))]
    if not values:
        return math.nan
    return len(values) / sum(1 / value for value in values) if min(values) > 0 else 0.0


class Ranking:
    """The AUC of `scores` [N] under any weights. With [N, C] arrays, a row's C entries share its weight."""

    def __init__(self, positive: NDArray[np.bool_], scores: NDArray) -> None:
        order = np.argsort(scores, axis=None)
        rows = np.unravel_index(order, scores.shape)[0]
        positive, scores = positive.ravel()[order], scores.ravel()[order]
        self.positive_rows, self.negative_rows = rows[positive], rows[~positive]
        self.beaten, self.beaten_or_tied = _standing(scores[positive], scores[~positive])

    def __call__(self, weights: Floats) -> Floats:
        below = np.zeros((len(self.negative_rows) + 1, weights.shape[1]))
        np.cumsum(weights[self.negative_rows], axis=0, out=below[1:])
        positives = weights[self.positive_rows]
        wins = np.einsum("nb,nb->b", positives, below[self.beaten] + below[self.beaten_or_tied])
        return ratio(wins, 2 * positives.sum(axis=0) * below[-1])


class _PooledRanking:
    """`Ranking` under weights [P, B] of patients, from how often each one's positives beat each one's negatives."""

    def __init__(self, ranking: Ranking, owners: NDArray[np.intp], count: int) -> None:
        positive, negative = owners[ranking.positive_rows], owners[ranking.negative_rows]
        self.positives, self.negatives = (np.bincount(each, minlength=count) for each in (positive, negative))
        below = (np.r_[0, np.cumsum(negative == patient)] for patient in range(count))
        self.wins = np.array(
            [np.bincount(positive, b[ranking.beaten] + b[ranking.beaten_or_tied], count) for b in below]
        )

    def __call__(self, weights: Floats) -> Floats:
        return ratio(
            (weights * (self.wins @ weights)).sum(0), 2 * (self.positives @ weights) * (self.negatives @ weights)
        )


class Weighted:
    """Metrics of `rows` bags under any weights: called with [N, B], it gives B values of each."""

    rows: int

    def __call__(self, weights: Floats) -> dict[str, Floats]:
        raise NotImplementedError

    def unweighted(self) -> dict[str, float]:
        """The metrics with every row counted once."""
        return {name: float(values[0]) for name, values in self(np.ones((self.rows, 1))).items()}


class Decisions(NamedTuple):
    """The index [S, N], among `classes`, that a decision rule predicts for each of N bags under each of S seeds."""

    classes: Sequence[str]
    predicted: NDArray[np.intp]


class Metrics(Weighted):
    """Those of `measure`, and for `ordered` classes Cohen's kappa with quadratic weights.

    The likeliest class is the predicted one, unless there are `decisions`, which also add `recall_<class>`.
    """

    def __init__(
        self, labels: ArrayLike, probabilities: ArrayLike, decisions: Decisions | None = None, ordered: bool = False
    ) -> None:
        labels, probabilities = np.asarray(labels, dtype=np.intp), np.asarray(probabilities)
        if probabilities.ndim not in (2, 3) or labels.shape != probabilities.shape[-2:-1]:
            raise ValueError(f"labels of shape {labels.shape} do not match probabilities of {probabilities.shape}")
        self.rows, classes = probabilities.shape[-2:]
        if ((labels < 0) | (labels >= classes)).any():
            raise ValueError(f"labels must lie between 0 and {classes - 1}")
        truth = labels[:, None] == np.arange(classes)
        by_seed = probabilities if probabilities.ndim == 3 else probabilities[None]
        names, predicted = decisions or Decisions((), by_seed.argmax(2))
        self.seeds = [_Seed(truth, *seed, names, ordered) for seed in zip(by_seed, predicted, strict=True)]

    def __call__(self, weights: Floats) -> dict[str, Floats]:
        results = [seed(weights) for seed in self.seeds]
        return {name: np.mean([result[name] for result in results], axis=0) for name in results[0]}

    def by_patient(self, owners: NDArray[np.intp], count: int) -> "Metrics":
        """The same metrics under weights of the rows' `owners`, which is faster where each has very many rows."""
        pooled = copy.deepcopy(self)
        for seed in pooled.seeds:
            seed.tallies = np.apply_along_axis(lambda row: np.bincount(owners, row, count), 2, seed.tallies)
            seed.rankings = [_PooledRanking(each, owners, count) for each in seed.rankings]
            seed.pooled = seed.pooled and _PooledRanking(seed.pooled, owners, count)
        return pooled


class _Seed:
    """One model's `probabilities` [N, C] against the one-hot `truth` [N, C]."""

    def __init__(
        self,
        truth: NDArray[np.bool_],
        probabilities: NDArray,
        predicted: NDArray[np.intp],
        names: Sequence[str],
        ordered: bool,
    ) -> None:
        classes = truth.shape[1]
        self.names = names
        self.distances = np.subtract.outer(range(classes), range(classes)) ** 2 if ordered else None
        called = predicted[:, None] == np.arange(classes)
        self.finite = bool(np.isfinite(probabilities).all())
        self.tallies = np.stack(
            [truth.T, called.T, (truth & called).T, truth.T * (truth.argmax(1) - called.argmax(1)) ** 2]
        ).astype(np.float64)
        # Two classes have one ROC curve between them.
        self.rankings: list[Any] = [
            Ranking(truth[:, c], probabilities[:, c]) for c in ([1] if classes == 2 else range(classes))
        ]
        self.pooled: Any = Ranking(truth, probabilities) if classes > 2 else None

    def __call__(self, weights: Floats) -> dict[str, Floats]:
        actual, called, correct, missed = self.tallies @ weights
        values = {
            "auc": _macro(np.stack([ranking(weights) for ranking in self.rankings])),
            "accuracy": ratio(correct.sum(axis=0), actual.sum(axis=0)),
            "balanced_accuracy": _macro(ratio(correct, actual)),
            "f1": _macro(ratio(2 * correct, np.where(actual > 0, actual + called, 0))),
        }
        if self.distances is not None:
            values["kappa"] = 1 - ratio(missed.sum(0) * actual.sum(0), (actual * (self.distances @ called)).sum(0))
        if self.pooled is not None:
            values["auc_micro"] = self.pooled(weights)
        for name, recall in zip(self.names, ratio(correct, actual), strict=False):
            values[f"recall_{name}"] = recall
        return values if self.finite else {name: np.full(weights.shape[1], np.nan) for name in values}


def _standing(positives: NDArray, negatives: NDArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """How many of the sorted `negatives` each positive beats, and how many it beats or ties."""
    return np.searchsorted(negatives, positives, "left"), np.searchsorted(negatives, positives, "right")


def ratio(part: Floats, whole: NDArray) -> Floats:
    return np.divide(part, whole, out=np.full(part.shape, np.nan), where=whole > 0)


def _macro(values: Floats) -> Floats:
    """Average [C, B] over the classes for which it is defined."""
    return ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))
