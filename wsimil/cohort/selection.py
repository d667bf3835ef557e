"""Which tiles of a bag an aggregator sees. A selection derives from scores, and never from a label."""

import shlex
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsimil.cohort.cohort import Cohort
from wsimil.errors import UsageError
from wsimil.specs import SelectSpec
from wsimil.store.keys import Method
from wsimil.store.model_folder import Record
from wsimil.store.workspace import Workspace


def select_rows(scores: NDArray[np.float32], spec: SelectSpec, bag: str) -> NDArray[np.intp]:
    """Index the k highest and k lowest of `scores` [N], best first (NcIEMIL Eq. 4). Ties keep tile order.

    A bag of at most 2k tiles is kept whole. `top` takes the 2k highest, and `random` any 2k, seeded by `bag`.
    """
    if spec.strategy == "random":
        return np.random.default_rng(zlib.crc32(bag.encode())).permutation(len(scores))[: spec.tiles]
    ranked = np.argsort(-scores, kind="stable")
    if spec.strategy == "top" or len(ranked) <= spec.tiles:
        return ranked[: spec.tiles]
    return np.r_[ranked[: spec.k], ranked[-spec.k :]]


class Selection(Record, frozen=True):
    """A target's latest `select`: K and the strategy, and the scorers with all that they were trained on."""

    spec: SelectSpec
    cohort: str
    basis: Method  # the embeddings that the scorers, or their extractors, started from
    inputs: str
    scorers: str  # their folder's name
    scored: list[Method]  # the embeddings that each fold's scorer reads
    scores: Method

    @property
    def finetuned(self) -> bool:
        return self.scored[0] != self.basis

    @classmethod
    def latest(cls, workspace: Workspace, target: str) -> "Selection":
        if not (path := selection_path(workspace, target)).exists():
            raise UsageError(f"no tiles have been selected for {target!r}", f"run {_command(target)} first")
        return cls.load(path)

    def require_current(self, cohort: Cohort) -> None:
        complete = all(file.find(method) for file in cohort.files for method in (self.scores, *self.scored))
        options = f" --k {self.spec.k}" + f" --strategy {self.spec.strategy}" * (self.spec.strategy != "both")
        options += " --finetune" * self.finetuned
        if (self.cohort, self.inputs) != (cohort.id, cohort.inputs(self.basis)) or not complete:
            raise UsageError(
                "the labels, slides or split have changed since the scorers were trained",
                f"run {_command(cohort.target)}{options} again",
            )


def _command(target: str) -> str:
    return "wsimil select" + f" --target {shlex.quote(target)}" * (target != "label")


def selection_path(workspace: Workspace, target: str) -> Path:
    return workspace.target_folder(target) / "selection.json"


def scorer_path(cohort: Cohort, scorers: str, fold: int) -> Path:
    return cohort.workspace.target_folder(cohort.target) / "scorers" / scorers / f"fold{fold}.safetensors"
