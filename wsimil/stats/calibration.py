"""Making probabilities mean what they say, and sets of classes that hold the true one nine times in ten."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsimil.stats.metrics import Floats

COVERAGE = 0.9
FEWEST_PER_CLASS = 9  # with fewer, no threshold can promise that coverage
_SURE = 0.8  # a class this likely is always in the set, or a flawless model would call a tenth of its slides uncertain
_FLOOR = 1e-9
_BINS, _BIN_BAGS = 10, 16


def _log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, _FLOOR))


def rescaled(probabilities: Floats, scale: float, offsets: Sequence[float] | Floats) -> Floats:
    """softmax(scale * log p + offsets), over the last axis."""
    logits = scale * _log(probabilities) + offsets
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Platt(NamedTuple):
    """A scale and offsets for `rescaled`, their mean log loss, and the loss with no rescaling."""

    scale: float
    offsets: Floats
    loss: float
    unchanged_loss: float


def fit_platt(labels: NDArray[np.intp], probabilities: Floats, equal_classes: bool, with_offsets: bool) -> Platt:
    """The rescaling that best explains `labels` [N] by each seed's `probabilities` [S, N, C].

    Targets are softened as in Platt (1999), so that a separable cohort gives a finite answer.
    """
    from scipy.optimize import minimize

    classes = probabilities.shape[-1]
    logs = _log(probabilities)
    counts = np.bincount(labels, minlength=classes)
    # Softening a rare class more than the others would tilt offsets that are meant to weigh them equally.
    sizes = np.full(classes, counts.min()) if equal_classes and with_offsets else counts
    targets = (np.eye(classes) * sizes + 1)[labels] / (sizes[labels, None] + classes)
    weights = (1 / counts[labels] if equal_classes else np.ones(len(labels)))[:, None]
    weights /= weights.sum() * len(probabilities)

    def loss(values: Floats) -> tuple[float, Floats]:
        found = rescaled(probabilities, values[0], values[1:])
        slopes = weights * (found - targets)
        return -(weights * targets * _log(found)).sum(), np.r_[(slopes * logs).sum(), slopes.sum((0, 1))]

    bounds = [(0.05, 20)] + [(-20, 20) if with_offsets else (0, 0)] * classes
    start = np.r_[1, np.zeros(classes)]
    best = minimize(loss, start, jac=True, bounds=bounds)
    return Platt(float(best.x[0]), best.x[1:], float(best.fun), loss(start)[0])


def fit_scaling(labels: NDArray[np.intp], probabilities: Floats, balanced: bool) -> tuple[float, list[float]]:
    """The scale and offsets that calibrate `probabilities`. With `balanced`, classes weigh equally, with no offsets.

    The change is shrunk towards none, and is none unless it is significant: folds that are rescaled differently for
    no reason would rank worse together.
    """
    from scipy.special import chdtri

    best = fit_platt(labels, probabilities, equal_classes=balanced, with_offsets=not balanced)
    evidence = 2 * len(labels) * (best.unchanged_loss - best.loss)  # the likelihood ratio's statistic
    freedom = 1 if balanced else probabilities.shape[-1]
    trust = max(0, 1 - chdtri(freedom, 0.05) / max(evidence, _FLOOR))
    return float(1 + trust * (best.scale - 1)), (trust * best.offsets).tolist()


def conformal_thresholds(labels: NDArray[np.intp], probabilities: Floats) -> list[float]:
    """For each class, the probability that a new member of it reaches with chance `COVERAGE` or more (Vovk, 2015)."""
    own = (np.sort(probabilities[labels == label, label]) for label in range(probabilities.shape[1]))
    return [min(_SURE, float(each[math.floor(round((1 - COVERAGE) * (len(each) + 1), 9)) - 1])) for each in own]


def is_uncertain(
    probabilities: Floats, thresholds: Floats, predicted: NDArray[np.intp] | None = None
) -> NDArray[np.bool_]:
    """Whether the classes that reach their thresholds are anything but the `predicted` (or likeliest) one alone."""
    if predicted is None:
        predicted = probabilities.argmax(-1)
    chosen = np.arange(probabilities.shape[-1]) == np.expand_dims(predicted, -1)
    return ((probabilities >= thresholds) != chosen).any(-1)


class Reliability(NamedTuple):
    """For up to ten bins of equally many bags: the mean probability, how often it came true, and the bags."""

    stated: Floats
    observed: Floats
    weights: Floats

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.stated - self.observed), weights=self.weights))


def reliability(labels: NDArray[np.intp], probabilities: Floats, balanced: bool = False) -> Reliability:
    """Of the second class's probability, or with more classes of the likeliest one's."""
    called = np.ones(len(labels), int) if probabilities.shape[1] == 2 else probabilities.argmax(1)
    stated, counts = probabilities[np.arange(len(labels)), called], np.bincount(labels)
    weights = len(labels) / (np.count_nonzero(counts) * counts[labels]) if balanced else np.ones(len(labels))
    count = min(_BINS, -(-len(labels) // _BIN_BAGS))
    bins = np.searchsorted(np.sort(stated), stated) * count // len(labels)
    totals, sums, hits = (np.bincount(bins, weights * each).astype(float) for each in (1, stated, labels == called))
    return Reliability(sums[totals > 0] / totals[totals > 0], hits[totals > 0] / totals[totals > 0], totals[totals > 0])
