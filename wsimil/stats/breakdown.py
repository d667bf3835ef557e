"""Where a classifier goes wrong: between which classes, and at which sizes of structure."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsimil.stats.metrics import Decisions, Floats

SIZE_EDGES = np.array([512, 768, 1024, 1280]) / 224  # in tiles; TBA-MIL's tiles are 224 px


class SizeBin(NamedTuple):
    from_um: float
    to_um: float  # nan for the last
    structures: int
    classes: int  # that are present, over which the accuracy is balanced
    balanced_accuracy: float


def confusion(labels: NDArray[np.intp], decisions: Decisions) -> Floats:
    """How many bags of each class are predicted as each, [C, C], in the mean over seeds."""
    classes = len(decisions.classes)
    cells = labels * classes + decisions.predicted
    return np.bincount(cells.ravel(), minlength=classes**2).reshape(classes, classes) / len(decisions.predicted)


def by_size(labels: NDArray[np.intp], decisions: Decisions, sizes_um: Floats, tile_um: float) -> list[SizeBin]:
    edges = (SIZE_EDGES * tile_um).round().tolist()
    right = decisions.predicted == labels
    bins = []
    for number, (low, high) in enumerate(itertools.pairwise([0.0, *edges, np.nan])):
        inside = np.searchsorted(edges, sizes_um) == number
        recalls = [right[:, inside & (labels == label)].mean() for label in np.unique(labels[inside])]
        accuracy = float(np.mean(recalls)) if recalls else np.nan
        bins.append(SizeBin(low, high, int(inside.sum()), len(recalls), accuracy))
    return bins
