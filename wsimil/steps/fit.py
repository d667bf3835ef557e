"""`fit`: train a model on every fold, and judge each fold on the slides that it never saw."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Unpack

import torch

from wsimil.cohort.cohort import Cohort, CohortOptions
from wsimil.cohort.exposure import overlaps, seen_slides
from wsimil.cohort.predictions import Prediction, save_predictions, sheets
from wsimil.cohort.roster import read_roster
from wsimil.cohort.split import HELD_OUT
from wsimil.errors import UsageError
from wsimil.machine import cores
from wsimil.models.aggregators.registry import AGGREGATORS
from wsimil.models.device import pick_device
from wsimil.models.encoder import weights_path
from wsimil.models.weights import save_weights
from wsimil.progress import log, meter
from wsimil.specs import RecipeName
from wsimil.stats.intervals import bootstrap
from wsimil.steps.batch import Paths, slide_files
from wsimil.steps.fitting.on_features import AggregatorPlan, ScorerPlan
from wsimil.steps.fitting.on_pixels import SupervisedPlan, ThumbnailPlan
from wsimil.steps.fitting.plan import Plan, Request
from wsimil.store.atomic import publish, write_json
from wsimil.store.keys import digest, unique
from wsimil.store.model_folder import Member, Recipe, check_name, mark_latest, member_name, publish_model
from wsimil.store.rows import defined
from wsimil.store.workspace import PathLike, Workspace
from wsimil.training.ensemble import Ensemble

VERSION = 1
BASELINES: dict[str, Callable[[Request], Plan]] = {
    "scorer": ScorerPlan,
    "thumbnail": ThumbnailPlan,
    "supervised": SupervisedPlan,
}


def fit(
    architecture: str,
    files: Paths | None = None,
    *,
    name: str | None = None,
    recipe: RecipeName = "default",
    settings: Mapping[str, Any] | None = None,
    selected: bool = False,
    init: PathLike | None = None,
    annotations: PathLike | None = None,
    encoder: str | None = None,
    weights: PathLike | None = None,
    seed: int = 0,
    repeats: int = 1,
    device: str = "auto",
    workers: int | None = None,
    force: bool = False,
    **options: Unpack[CohortOptions],
) -> Path:
    """Cross-validate `architecture` on slide `files` (default: the whole workspace), and give the model's folder.

    A model that is current is left alone, and an interrupted one resumes at its unfinished fold.
    """
    if architecture not in (*AGGREGATORS, *BASELINES):
        raise UsageError(f"there is no model {architecture!r}", f"choose from {', '.join([*AGGREGATORS, *BASELINES])}")
    if repeats < 1:
        raise UsageError(f"--repeats {repeats} would train nothing", "give 1 or more")
    name, chosen = check_name(architecture if name is None else name), pick_device(device)
    roster = read_roster(slide_files(files, options.get("store")), options.get("labels"), options.get("target"))
    extras = (selected, init, annotations, encoder, weights)
    request = Request(architecture, roster, options, recipe, settings or {}, chosen, workers or cores(), *extras)
    plan = BASELINES.get(architecture, AggregatorPlan)(request)
    seeds, workspace = range(seed, seed + repeats), roster.workspace
    key, folder = _key(architecture, plan, seeds), workspace.models / name
    with workspace.lock(f"model-{name}"):
        if not force and (folder / "recipe.json").exists() and Recipe.load(folder / "recipe.json").key == key:
            log.info("%s is current", folder)
        else:
            staged = workspace.models / f".{name}.{key}.partial"
            if force:
                shutil.rmtree(staged, ignore_errors=True)
            members = _train(plan, seeds, staged)
            _finish(staged, _recipe(architecture, plan, key, members), plan.cohort, chosen)
            if earlier := publish_model(staged, folder):
                log.info("The earlier %s is kept as %s", name, earlier.name)
    mark_latest(folder, workspace)
    return folder


def _key(architecture: str, plan: Plan, seeds: range) -> str:
    settings = (architecture, plan.options, plan.training, plan.selection and plan.selection.model_dump(), list(seeds))
    return digest(VERSION, settings, plan.cohort.id, plan.cohort.bag, plan.inputs)


def _train(plan: Plan, seeds: range, folder: Path) -> list[Member]:
    members = []
    for fold, seed in itertools.product(range(plan.cohort.folds), seeds):
        stem = folder / member_name(seed, fold)
        if not stem.with_suffix(".json").exists():
            member, state = plan.train(seed, fold, folder)
            save_weights(state, stem.with_suffix(".safetensors"), folder)
            member.save(stem.with_suffix(".json"), folder)
        stem.with_suffix(".checkpoint").unlink(missing_ok=True)
        members.append(Member.load(stem.with_suffix(".json")).model_copy(update={"history": []}))
    return members


def _recipe(architecture: str, plan: Plan, key: str, members: list[Member]) -> Recipe:
    cohort = plan.cohort
    return Recipe(
        key=key,
        versions=dict(_versions("wsimil", "torch", "timm", "openslide-python")),
        architecture=architecture,
        options=plan.options,
        training=plan.training,
        selection=plan.selection,
        tiles=plan.tiles,
        target=cohort.target,
        classes=cohort.classes,
        has_normal=cohort.has_normal,
        bag=cohort.bag,
        folds=cohort.folds,
        members=members,
        slides=seen_slides(cohort),
        ancestors=list(plan.ancestors),
    )


def _versions(*packages: str) -> Iterator[tuple[str, str]]:
    for package in packages:
        with suppress(PackageNotFoundError):  # a checkout that is on the path but not installed
            yield package, version(package)


def _finish(folder: Path, recipe: Recipe, cohort: Cohort, device: torch.device) -> None:
    """Predict held-out slides from the saved weights, as `predict` would, and complete the folder."""
    predictions = _held_out(Ensemble(folder, recipe, device), cohort)
    save_predictions(folder, recipe.classes, predictions)
    metrics = {
        split: {name: value._asdict() for name, value in bootstrap(sheet.labels, sheet.by_seed, sheet.groups).items()}
        for split, sheet in sheets(recipe, predictions).items()
    }
    write_json(folder / "metrics.json", {**defined(metrics), "notes": overlaps(recipe, recipe.slides)}, folder)
    _take_encoders(folder, recipe.members, cohort.workspace)
    recipe.save(folder / "recipe.json", folder)
    for leftover in folder.glob(".*.tmp"):
        leftover.unlink()


def _held_out(ensemble: Ensemble, cohort: Cohort) -> list[Prediction]:
    recipe, predictions = ensemble.recipe, []
    slides = {seen.slide: seen for seen in recipe.slides}
    with meter("Predicting held-out slides", "bags", len(cohort.bags)) as progress:
        for bag in cohort.bags:
            indices = ensemble.members_of({fold for fold, role in enumerate(bag.roles) if role == HELD_OUT})
            for index, found in zip(indices, ensemble.probabilities(bag.name, bag.files, indices), strict=True):
                member = recipe.members[index]
                predictions += [Prediction(slides[file.slide], member.seed, member.fold, found) for file in bag.files]
            progress.advance()
    return predictions


def _take_encoders(folder: Path, members: Sequence[Member], workspace: Workspace) -> None:
    """Put the encoders that no hub has in the model, so that it predicts when copied alone."""
    for method in unique(method for member in members for method in member.methods):
        if method.notes.get("local"):
            source = weights_path(workspace.encoders, method.settings["weights_hash"])
            if not source.exists():
                raise UsageError(f"{source} is gone", "run the same wsimil embed, or select --finetune --force, again")
            with publish(folder / source.name, folder) as temporary:
                try:
                    temporary.hardlink_to(source)
                except OSError:
                    shutil.copyfile(source, temporary)
