"""`tile`: find the tissue, and lay a grid on it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError, UsageError, some
from wsimil.machine import cores
from wsimil.parallel import each
from wsimil.progress import log, meter
from wsimil.slides.files import find_slides
from wsimil.slides.fingerprint import fingerprint
from wsimil.slides.grid import lay_grid, outline, tile_side
from wsimil.slides.names import SLIDE_SUFFIXES, slide_id
from wsimil.slides.overview import draw_thumbnail, overview_scale, read_overview
from wsimil.slides.slide import Slide
from wsimil.slides.tissue import tissue_mask
from wsimil.specs import TileSpec
from wsimil.steps.batch import OnDone, Outcome, Paths, Tally, as_paths
from wsimil.steps.resolutions import Resolutions, SlideMpp
from wsimil.store.atomic import write_bytes
from wsimil.store.keys import TISSUE, WHOLE_SLIDE, Method
from wsimil.store.slide_file import Result, SlideFile, Source
from wsimil.store.workspace import PathLike, Workspace
from wsimil.store.writer import Arrays, commit


def tile_method(spec: TileSpec) -> Method:
    return Method("tiles", 1, spec.model_dump(), TISSUE)


def tile(
    slides: Paths,
    *,
    store: PathLike | None = None,
    mpp: float | None = None,
    size: int | None = None,
    overlap: float | None = None,
    min_tissue: float | None = None,
    slide_mpp: SlideMpp = None,
    workers: int | None = None,
    force: bool = False,
    on_done: OnDone = None,
) -> Outcome:
    """Tile `slides` (files or folders) into the workspace, skipping those that are current.

    A number as `slide_mpp` serves the slides that record no believable resolution. A table or mapping
    sets the resolution of each slide that it names.
    """
    spec = TileSpec.of(size_px=size, mpp=mpp, overlap=overlap, min_tissue=min_tissue)
    tiler = Tiler(Workspace.at(store), spec, Resolutions.of(slide_mpp), force)
    tally = Tally("tile", on_done)
    found = gather_slides(slides)
    with meter("Tiling", "slides", len(found) if isinstance(found, list) else 0) as progress:
        for (path, _), future in each(tiler, found, workers or cores()):
            is_slide = os.path.lexists(path) and path.name.lower().endswith(SLIDE_SUFFIXES)
            with tally.attempt(tiler.workspace if is_slide else None, slide_id(path.name)):
                tally.done(future.result().path)
            progress.advance()
    if not tally.outcome.done and not tally.outcome.failed:
        raise UsageError("no slides were given", "name slides or a folder of them")
    log.info("%d slides are tiled; check them in %s", len(tally.outcome.done), tiler.workspace.root / "thumbnails")
    return tally.outcome


def with_whole_slide_tile(file: SlideFile) -> SlideFile:
    if file.source is None or file.find(WHOLE_SLIDE):
        return file
    details = {"side": max(file.source.width, file.source.height)}
    cells = _cells(np.zeros((1, 2), np.int64), np.zeros((1, 2), np.int32))
    return commit(file, [(Result(WHOLE_SLIDE, file.source.fingerprint, file.source.mpp, 1, details), cells)])


def _cells(coords: NDArray[np.int64], grid: NDArray[np.int32]) -> Arrays:
    return {"coords": coords, "grid": grid, "region": np.zeros(len(coords), np.int32)}


Found = tuple[Path, Path | None]  # a slide, and another file with its id


def refuse_namesake(found: Found) -> None:
    if found[1]:
        raise SlideError(f"{found[0]} and {found[1]} have the same id", "rename or remove one of them")


def gather_slides(slides: Paths) -> Iterable[Found]:
    """Each slide once. Where two files share an id, both are marked, or in a stream the later one."""
    paths = as_paths(slides)
    by_id: dict[str, list[Path]] = defaultdict(list)

    def distinct() -> Iterator[Path]:
        for path in find_slides(paths):
            namesakes = by_id[slide_id(path.name)]
            if all(path.resolve() != other.resolve() for other in namesakes):
                namesakes.append(path)
                yield path

    def with_namesake(path: Path) -> Found:
        return path, next((other for other in by_id[slide_id(path.name)] if other != path), None)

    if not isinstance(paths, list):
        return map(with_namesake, distinct())
    if absent := [path for path in paths if not path.exists() and slide_id(path.name) == path.name]:
        raise UsageError(f"{some(absent)} does not exist", "name slides or a folder of them")
    return [with_namesake(path) for path in list(distinct())]


@dataclass(frozen=True)
class Tiler:
    """Brings one slide's file up to date."""

    workspace: Workspace
    spec: TileSpec
    resolutions: Resolutions
    force: bool = False

    def __call__(self, found: Found) -> SlideFile:
        refuse_namesake(found)
        path = found[0]
        file = self.workspace.slide_file(slide_id(path.name))
        try:
            source = self.resolutions.settle(file.slide, self._identify(path, file))
        except OSError as error:
            raise SlideError(f"cannot read {path} ({error.strerror})", "check the path and its permissions") from None
        wanted = Result(tile_method(self.spec), source.fingerprint, source.mpp, 0)
        tiles = file.results.get(wanted.name)
        if tiles and not self.force and tiles == file.latest("tiles", imported=False):
            return commit(file, source=source)
        return self._lay(path, file, source)  # also for earlier settings, whose thumbnail must be drawn again

    def _identify(self, path: Path, file: SlideFile) -> Source:
        stat, old = path.stat(), file.source
        absolute = os.path.abspath(path)  # noqa: PTH100 (links stay as the user named them)
        relative = os.path.relpath(absolute, self.workspace.root.resolve())
        place = (absolute, relative, stat.st_size, stat.st_mtime_ns)
        if old and place == (old.source, old.source_relative, old.source_bytes, old.source_mtime_ns) and not self.force:
            return old
        identity = fingerprint(path)
        if old and identity == old.fingerprint:
            return Source(*place, identity, old.width, old.height, old.mpp, old.mpp_from)
        if old and absolute != old.source and relative != old.source_relative and not self.force:
            raise SlideError(
                f"{path} has the id of another slide, tiled from {old.source}",
                "rename it, or pass --force to replace that slide and its results",
            )
        with Slide(path) as slide:
            return Source(*place, identity, slide.width, slide.height, *self.resolutions.measure(slide))

    def _lay(self, path: Path, file: SlideFile, source: Source) -> SlideFile:
        with Slide(path) as slide:
            side = tile_side(slide, source.mpp, self.spec)
            scale = overview_scale(slide, source.mpp)
            overview = read_overview(slide, scale)
            mask = tissue_mask(overview, source.mpp * scale)
            coords, grid = lay_grid(slide, mask, side, self.spec)
            rings = outline(mask, slide)
        thumbnail = self.workspace.thumbnail_path(file.slide)
        with self.workspace.lock(file.path.name):
            write_bytes(thumbnail, draw_thumbnail(overview, source.width, rings, coords, side), self.workspace.scratch)
        if not len(coords):
            raise SlideError(f"no tissue was found in {path.name}", f"look at {thumbnail}, or lower --min-tissue")
        self.workspace.clear_failure(file.slide, "embed")  # it was of other tiles
        regions = Result(TISSUE, source.fingerprint, source.mpp, 0)
        tiles = Result(tile_method(self.spec), source.fingerprint, source.mpp, len(coords), {"side": side})
        outlines = {
            "vertices": np.concatenate([np.empty((0, 2), np.float32), *rings]),
            "ring_ends": np.cumsum([len(ring) for ring in rings], dtype=np.int64),
            "ring_region": np.zeros(len(rings), np.int32),
            "frames": np.eye(2, 3)[None],
        }
        return commit(file, [(regions, outlines), (tiles, _cells(coords, grid))], [regions, tiles], source)
