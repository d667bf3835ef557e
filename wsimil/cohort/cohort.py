"""A cohort: labelled slides with their classes, their bags and their frozen split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

from wsimil.cohort.classes import order_classes
from wsimil.cohort.folds import read_folds
from wsimil.cohort.roster import Roster
from wsimil.cohort.split import (
    HELD_OUT,
    UNUSED,
    Group,
    Split,
    check,
    check_class_sizes,
    extend,
    from_supplied,
    group_rows,
)
from wsimil.errors import UsageError, some
from wsimil.progress import log
from wsimil.specs import DEFAULT_FOLDS, BagKind
from wsimil.store.keys import Method, digest
from wsimil.store.slide_file import SlideFile
from wsimil.store.workspace import PathLike, Workspace


class CohortOptions(TypedDict, total=False):
    """The options that `select` and `fit` share; see the commands' help."""

    store: PathLike | None
    labels: PathLike | None
    target: str | None
    normal: str | None
    features: str | None
    bag: BagKind
    folds: int | None
    splits: PathLike | None
    resplit: bool
    allow_missing: bool


@dataclass(frozen=True)
class Bag:
    """One slide, or all of a patient's."""

    name: str
    files: tuple[SlideFile, ...]
    patients: tuple[str, ...]  # each slide's, as the table has it
    group: str
    label: int
    roles: str  # a letter per fold

    @property
    def is_test(self) -> bool:
        return set(self.roles) == {HELD_OUT}


@dataclass(frozen=True)
class Cohort:
    workspace: Workspace
    target: str
    classes: tuple[str, ...]
    has_normal: bool
    bag: BagKind
    folds: int
    bags: tuple[Bag, ...]

    @cached_property
    def files(self) -> list[SlideFile]:
        return [file for bag in self.bags for file in bag.files]

    @cached_property
    def id(self) -> str:
        """A hash of the slides, their labels and their split, however they are bagged."""
        slides = sorted((file.slide, bag.group, bag.label, bag.roles) for bag in self.bags for file in bag.files)
        return digest(self.target, self.classes, self.has_normal, slides)

    def inputs(self, method: Method) -> str:
        """A hash of every slide's result of `method`."""
        return digest(sorted((file.slide, (r := file.find(method)) and r.key) for file in self.files))

    def with_files(self, files: Iterable[SlideFile]) -> "Cohort":
        """This cohort, with newer versions of some of its files."""
        newer = {file.slide: file for file in files}
        bags = (replace(bag, files=tuple(newer.get(file.slide, file) for file in bag.files)) for bag in self.bags)
        return replace(self, bags=tuple(bags))

    def members(self, fold: int, role: str) -> list[int]:
        return [index for index, bag in enumerate(self.bags) if bag.roles[fold] == role]


def form_cohort(roster: Roster, needs: Method, options: CohortOptions) -> Cohort:
    """The slides of `roster` that have a result of `needs`, on the target's split, which this freezes or extends."""
    files = _complete(roster, needs, options.get("allow_missing", False))
    rows = [row for row in roster.labels.rows if row.slide in files]
    groups = group_rows(rows, {slide: file.fingerprints() for slide, file in files.items()})
    workspace, target = roster.workspace, roster.labels.target
    path = workspace.target_folder(target) / "split.json"
    with workspace.lock(path.name):
        frozen = Split.load(path)
        normal = options.get("normal") or (frozen.normal if frozen else None)
        classes, has_normal = order_classes([row.label for row in rows], normal)
        split = replace(_updated(frozen, groups, classes, options), normal=normal)
        groups = _placed(groups, split)
        check(split, groups, classes)
        kind = options.get("bag", "slide")
        bags = tuple(bag for group in groups for bag in _bags(group, kind, files, classes, split))
        if frozen and split.shuffle != frozen.shuffle:
            frozen.save(path.with_name(f"split.{frozen.shuffle}.json"), workspace.scratch)
        if split != frozen:
            split.save(path, workspace.scratch)
    cohort = Cohort(
        workspace, target, classes, has_normal, kind, split.folds, tuple(sorted(bags, key=lambda b: b.name))
    )
    _announce(cohort, groups, roster.labels.path)
    return cohort


def _complete(roster: Roster, needs: Method, allow_missing: bool) -> dict[str, SlideFile]:
    failures = roster.workspace.failures()
    lacking = {
        slide: failures[slide].message if slide in failures else f"it has no such {needs.kind}; run the steps before"
        for slide, file in roster.files.items()
        if not file.find(needs)
    }
    if lost := roster.lost | lacking:
        slide, why = next(iter(lost.items()))
        problem = f"{len(lost)} labelled slides are missing: {some(lost)} ({slide}: {why})"
        if not allow_missing:
            raise UsageError(problem, "repair them (wsimil ls shows why), or pass --allow-missing")
        log.warning("%s", problem)
    return {slide: file for slide, file in roster.files.items() if slide not in lost}


def _updated(frozen: Split | None, groups: Sequence[Group], classes: Sequence[str], options: CohortOptions) -> Split:
    folds, supplied = options.get("folds"), options.get("splits")
    if folds is not None and (folds < 2 or supplied):
        raise UsageError(f"--folds {folds} cannot be used" + " with --splits" * bool(supplied), "give 2 or more, alone")
    split = frozen or Split(folds or DEFAULT_FOLDS)
    if frozen and options.get("resplit"):
        split, frozen = Split(folds or (DEFAULT_FOLDS if frozen.supplied else frozen.folds), frozen.shuffle + 1), None
    if supplied:
        split = from_supplied(split, read_folds(Path(supplied)), groups)
    if frozen and (split != frozen or folds not in (None, frozen.folds)):
        raise UsageError(
            f"this target's split is frozen, with {frozen.folds} other folds",
            "pass --resplit to replace it; earlier models then no longer compare with later ones",
        )
    if split.supplied:
        return split
    check_class_sizes(groups, classes, split.folds)
    return extend(split, groups)


def _placed(groups: Sequence[Group], split: Split) -> list[Group]:
    """Leave out, by name, the slides that supplied folds do not mention."""
    present = {row.slide for group in groups for row in group.rows}
    if unplaced := present - split.roles.keys():
        log.warning("%d slides are in none of the folds and are left out: %s", len(unplaced), some(sorted(unplaced)))
    if split.supplied and (absent := split.roles.keys() - present):
        log.warning("%d slides of the folds are not in the cohort: %s", len(absent), some(sorted(absent)))
    kept = (Group(group.name, tuple(row for row in group.rows if row.slide in split.roles)) for group in groups)
    return [group for group in kept if group.rows]


def _bags(group: Group, kind: BagKind, files: dict[str, SlideFile], classes: Sequence[str], split: Split) -> list[Bag]:
    members = defaultdict(list)
    for row in group.rows:
        members[row.slide if kind == "slide" else group.name].append(row)
    bags = []
    for name, rows in members.items():
        if len({row.label for row in rows}) > 1:
            found = some(f"{row.slide} is {row.label}" for row in rows)
            raise UsageError(f"patient {name} has several labels ({found})", "give them one, or use --bag slide")
        per_fold = zip(*(split.roles[row.slide] for row in rows), strict=True)
        roles = "".join(next((role for role in letters if role != UNUSED), UNUSED) for letters in per_fold)
        slides, patients = tuple(files[row.slide] for row in rows), tuple(row.patient for row in rows)
        bags.append(Bag(name, slides, patients, group.name, classes.index(rows[0].label), roles))
    return bags


def _announce(cohort: Cohort, groups: Sequence[Group], labels: Path) -> None:
    counts = Counter(bag.label for bag in cohort.bags)
    sizes = ", ".join(f"{counts[index]} {name}" for index, name in enumerate(cohort.classes))
    normal = f"{cohort.classes[0]!r} is the normal class" if cohort.has_normal else "no class is normal"
    tests = sum(bag.is_test for bag in cohort.bags)
    log.info("%s: %s (%ss); %s (change with --normal)", labels, sizes, cohort.bag, normal)
    log.info("%d patients in %d folds, with %d test %ss", len(groups), cohort.folds, tests, cohort.bag)
    if all(group.name == group.rows[0].slide and len(group.rows) == 1 for group in groups):
        log.warning("Each slide counts as its own patient; if some share one, add a patient column")
