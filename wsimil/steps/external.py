"""Judging a model on an external cohort, none of whose patients may have shaped it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from wsimil.cohort.classes import match_class
from wsimil.cohort.labels import LabelRow, read_labels
from wsimil.cohort.predictions import Prediction
from wsimil.cohort.split import HELD_OUT, group_rows, identities
from wsimil.errors import LeakError, TableError, UsageError, some
from wsimil.progress import log
from wsimil.slides.names import slide_id
from wsimil.stats.intervals import Estimate
from wsimil.steps.batch import Paths
from wsimil.steps.predict import Judge
from wsimil.steps.replay import gather_inputs
from wsimil.steps.resolutions import SlideMpp
from wsimil.steps.tile import Found
from wsimil.steps.tile_scores import LesionSearch, has_tile_scores, score_bag
from wsimil.store.model_folder import Recipe, Seen
from wsimil.store.workspace import Workspace


@dataclass(frozen=True)
class External:
    labels: Path
    target: str | None
    slides: Paths | None
    slide_mpp: SlideMpp
    allow_missing: bool

    def judge(
        self, folder: Path, workspace: Workspace, annotations: Path | None, device: str, workers: int | None
    ) -> tuple[list[Prediction], dict[str, Estimate]]:
        judge = Judge(folder, workspace, self.slide_mpp, device, workers)
        recipe, rows = judge.recipe, self._rows(judge.recipe)
        inputs = self._inputs(rows, recipe, workspace)
        present = [rows[slide_id(path.name)] for path, _ in inputs]
        _refuse(folder, [r.slide for r in present if judge.exposure.shaped_folds(identities(r.slide, r.patient, ()))])
        groups = {
            row.slide: group for group in group_rows(present, {r.slide: () for r in present}) for row in group.rows
        }
        if recipe.bag == "patient" and (
            torn := {g.name for g in groups.values() if len({r.label for r in g.rows}) > 1}
        ):
            raise TableError(f"patients {some(sorted(torn))} have several labels", "this model needs one each")
        search = LesionSearch(recipe, annotations) if annotations and has_tile_scores(recipe) else None
        predictions = []
        for verdict in judge.verdicts(inputs, {slide: group.name for slide, group in groups.items()}):
            _refuse(folder, [file.slide for file in verdict.files if verdict.seen != "no"])
            slides = [_seen(rows[f.slide], groups[f.slide].name, f.fingerprints(), recipe) for f in verdict.files]
            for member, found in zip(recipe.members, verdict.probabilities, strict=True):
                predictions += [Prediction(seen, member.seed, member.fold, found) for seen in slides]
            if search:
                for scored in score_bag(judge.ensemble, slides, verdict.files, verdict.members):
                    search.add(scored)
        if judge.failed and not (self.allow_missing and predictions):
            raise UsageError(f"labelled slides failed: {some(judge.failed)}", "repair them, or pass --allow-missing")
        return predictions, search.estimates() if search else {}

    def _rows(self, recipe: Recipe) -> dict[str, LabelRow]:
        table = read_labels(self.labels, self.target or recipe.target)
        classes = {row.label: match_class(row.label, recipe.classes) for row in table.rows}
        if unknown := [label for label, index in classes.items() if index is None]:
            raise TableError(
                f"{self.labels} has the labels {some(unknown)}", f"use the model's: {some(recipe.classes, 20)}"
            )
        return {r.slide: replace(r, label=recipe.classes[classes[r.label] or 0], test=False) for r in table.rows}

    def _inputs(self, rows: dict[str, LabelRow], recipe: Recipe, workspace: Workspace) -> list[Found]:
        stored = [path for path in workspace.slide_paths() if path.stem in rows]
        if not (self.slides or stored):
            raise UsageError(f"none of {self.labels}'s slides is in {workspace.root}", "pass their folder as --slides")
        inputs = [found for found in gather_inputs(self.slides or stored, recipe) if slide_id(found[0].name) in rows]
        absent = rows.keys() - {slide_id(path.name) for path, _ in inputs}
        lost = [] if self.slides or self.allow_missing else sorted(rows.keys() & workspace.failures().keys())
        if lost or not inputs:
            problem = f"labelled slides failed: {some(lost)}" if lost else f"no slide of {self.labels} was found"
            raise UsageError(problem, "repair them, or pass --allow-missing" if lost else "check its ids and --slides")
        if absent:
            log.warning("%d rows of %s match no slide: %s", len(absent), self.labels, some(sorted(absent)))
        return inputs


def _seen(row: LabelRow, group: str, fingerprints: Iterable[str], recipe: Recipe) -> Seen:
    roles = HELD_OUT * recipe.folds
    return Seen(
        slide=row.slide,
        patient=row.patient,
        group=group,
        label=row.label,
        fingerprints=sorted(fingerprints),
        roles=roles,
    )


def _refuse(model: Path, slides: list[str]) -> None:
    if slides:
        raise LeakError(
            f"{model.name} was trained on {some(slides)}, or on their patients",
            "leave them out, or drop --labels for its cross-validation; if ids only coincide, make them distinct",
        )
