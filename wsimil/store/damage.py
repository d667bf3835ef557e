"""Mending slide files. The damaged one is always kept, in the workspace's damaged/."""

import itertools
from pathlib import Path
from typing import NamedTuple

from wsimil.progress import log
from wsimil.store.atomic import copy_file, fitted_name
from wsimil.store.slide_file import DamagedFile, Result, SlideFile
from wsimil.store.workspace import Workspace
from wsimil.store.writer import rewrite


class Mended(NamedTuple):
    kept_as: Path
    lost: list[Result] | None  # None if nothing could be read


def mend(workspace: Workspace, slide: str) -> Mended | None:
    """Replace a damaged slide file by one with its sound results. None if it is whole."""
    path = workspace.slide_path(slide)
    with workspace.lock(path.name):
        try:
            old = SlideFile.open(path)
            if not (lost := _unsound(old)):
                return None
        except DamagedFile:
            old, lost = SlideFile(path), None
        names = (workspace.damaged / fitted_name(slide, f".{number}.h5") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        copy_file(path, aside, workspace.scratch)  # and not a move, so that no kill leaves the slide unlisted
        rewrite(old, lost or [])
    log.warning("%s was damaged, and is kept as %s", path, aside)
    return Mended(aside, lost)


def mended_file(workspace: Workspace, slide: str, source: Path) -> SlideFile:
    """The slide's file. One that will not open is set aside, if `source` is there to make it again."""
    try:
        return workspace.slide_file(slide)
    except DamagedFile:
        if not source.exists():
            raise
    mend(workspace, slide)
    return workspace.slide_file(slide)


def _unsound(file: SlideFile) -> list[Result]:
    """The results that fail their checksums, and those that derive from them."""
    damaged = set()
    for result in file.results.values():
        try:
            file.arrays(result)
        except DamagedFile:
            damaged.add(result.name)
    return [result for result in file.results.values() if damaged.intersection(result.lineage)]
