"""`tile`: find the tissue, and lay a grid on it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError, UsageError
from wsimil.machine import cores
from wsimil.progress import log
from wsimil.slides.annotations import is_qupath
from wsimil.slides.fingerprint import stamp
from wsimil.slides.geojson import qupath_origin
from wsimil.slides.grid import grid_starts, lay_grid, outline, tile_side
from wsimil.slides.names import slide_id
from wsimil.slides.overview import draw_thumbnail, overview_scale, read_overview, upright_squares
from wsimil.slides.slide import Slide
from wsimil.slides.tissue import Detection, detect_tissue, out_of_focus_share
from wsimil.slides.tissue_files import find_masks, mask_identity, read_tissue
from wsimil.slides.traits import mean_colour, scanner_of
from wsimil.specs import StructureTileSpec, TileSpec
from wsimil.steps.batch import OnDone, Outcome, Paths, Tally
from wsimil.steps.resolutions import Resolutions, SlideMpp
from wsimil.steps.sources import Found, for_each_slide, identify
from wsimil.steps.spreading.spread import is_spread, spread
from wsimil.steps.tile_structures import tile_structures
from wsimil.store.damage import mended_file
from wsimil.store.keys import MASKED, TISSUE, WHOLE_SLIDE, Method
from wsimil.store.slide_file import Result, SlideFile, Source
from wsimil.store.workspace import PathLike, Workspace
from wsimil.store.writer import Arrays, commit


def tile_method(spec: TileSpec, regions: Method = TISSUE) -> Method:
    return Method("tiles", 1, spec.model_dump(), regions)


def tile(
    slides: Paths | None = None,
    *,
    store: PathLike | None = None,
    structures: bool = False,
    max_side: int | None = None,
    mpp: float | None = None,
    size: int | None = None,
    overlap: float | None = None,
    min_tissue: float | None = None,
    masks: PathLike | None = None,
    slide_mpp: SlideMpp = None,
    workers: int | None = None,
    force: bool = False,
    shard: str | None = None,
    ray: str | None = None,
    on_done: OnDone = None,
) -> Outcome:
    """Tile `slides` (files or folders) into the workspace, skipping those that are current.

    A number as `slide_mpp` serves the slides that record no believable resolution. A table or mapping
    sets the resolution of each slide that it names. With `structures`, the tiles cover each structure that
    `segment` found, in slide files or by default the whole workspace; none is then over `max_side` tiles wide.
    `masks` is a folder with a mask image or outlines for every slide, which replace the detection of tissue.
    `shard` ("2/8", counting from 1) keeps one part of the slides, and `ray` is a cluster's address or "local".
    """
    if is_spread(shard, ray):
        return spread(tile, locals(), Outcome())
    if structures:
        if overlap or min_tissue is not None or slide_mpp is not None or masks:
            raise UsageError(
                "--structures takes no --overlap, --min-tissue, --masks or --slide-mpp",
                "give the resolution to wsimil segment",
            )
        cut = StructureTileSpec.of(size_px=size, mpp=mpp, max_side=max_side)
        return tile_structures(slides, Workspace.at(store), cut, force, on_done)
    if slides is None or max_side:
        problem = "--max-side applies to --structures alone" if max_side else "no slides were given"
        raise UsageError(problem, "name slides or a folder of them, or pass --structures")
    spec = TileSpec.of(size_px=size, mpp=mpp, overlap=overlap, min_tissue=min_tissue)
    supplied = (MASKED, find_masks(Path(masks))) if masks else (TISSUE, None)
    tiler = Tiler(Workspace.at(store), spec, Resolutions.of(slide_mpp), force, *supplied)
    outcome = for_each_slide(tiler, slides, tiler.workspace, Tally("tile", on_done), "Tiling", workers or cores())
    log.info("%d slides are tiled; check them in %s", len(outcome.done), tiler.workspace.root / "thumbnails")
    return outcome


def with_whole_slide_tile(file: SlideFile) -> SlideFile:
    if file.source is None or file.find(WHOLE_SLIDE):
        return file
    details = {"side": max(file.source.width, file.source.height)}
    cells = _cells(np.zeros((1, 2), np.int64), np.zeros((1, 2), np.int32))
    return commit(file, [(Result(WHOLE_SLIDE, file.source.fingerprint, file.source.mpp, 1, details), cells)])


def _cells(coords: NDArray[np.int64], grid: NDArray[np.int32]) -> Arrays:
    return {"coords": coords, "grid": grid, "region": np.zeros(len(coords), np.int32)}


@dataclass(frozen=True)
class Tiler:
    """Brings one slide's file up to date.

    `masks` must have a file for each slide. With MASKED `regions` and no `masks`, as when a model meets new slides,
    a slide keeps its masked tiles, and if it has none its detected tissue stands in for a mask.
    """

    workspace: Workspace
    spec: TileSpec
    resolutions: Resolutions
    force: bool = False
    regions: Method = TISSUE
    masks: Mapping[str, Path] | None = None

    def __call__(self, found: Found) -> SlideFile:
        path = found[0]
        file = mended_file(self.workspace, slide_id(path.name), path)
        source = identify(found, file, self.workspace, self.resolutions, self.force)
        mask, old = self._mask_file(path, file), file.find(self.regions)
        method = tile_method(self.spec, self.regions)
        wanted = Result(method, source.fingerprint, source.mpp, 0, outlines=old.outlines if old else None)
        tiles = file.results.get(wanted.name)
        same_mask = mask is None or (old and self._describe(mask).items() <= old.details.items())
        if tiles and same_mask and not self.force and tiles == file.latest("tiles", imported=False):
            return commit(
                file, latest=[file.regions_of(tiles), tiles] if file.latest_structures() else [], source=source
            )
        if self.regions == TISSUE and (last := file.latest("regions")) and last.method == MASKED:
            log.warning("%s was tiled in a mask, and now its tissue is detected; pass --masks to keep it", file.slide)
        return self._lay(path, file, source, mask)  # also for earlier settings, whose thumbnail must be drawn again

    def _mask_file(self, path: Path, file: SlideFile) -> Path | None:
        if self.masks is None:
            return None
        if (mask := self.masks.get(file.slide)) is None or not mask.is_file() or mask.samefile(path):
            raise SlideError(
                f"--masks has no file for {file.slide}",
                f"add {file.slide}.png, .geojson or .xml, in a folder apart from the slides",
            )
        return mask

    def _describe(self, mask: Path) -> dict[str, Any]:
        absolute = os.path.abspath(mask)  # noqa: PTH100 (links stay as the user named them)
        details: dict[str, Any] = {"mask": absolute, "mask_relative": self.workspace.relative(absolute)}
        if is_qupath(mask):
            details["outline_reader"] = 2
        return details | {"mask_stamp": list(stamp(mask))}

    def _tissue(
        self, slide: Slide, source: Source, supplied: Path | None, detection: Detection
    ) -> tuple[NDArray[np.bool_], Result]:
        """A mask of the whole slide, and the record of it."""
        mask = detection.tissue
        details = {}
        if supplied:
            origin = qupath_origin(slide.properties)
            details = self._describe(supplied) | {"origin": list(origin)}
            mask = read_tissue(supplied, slide.sizes[0], origin)
        elif self.regions == MASKED:
            log.warning(
                "%s has no mask, so its tissue is detected; the model was fitted in masks (--masks)", slide.path
            )
        identity = mask_identity(mask) if self.regions == MASKED else None
        return mask, Result(self.regions, source.fingerprint, source.mpp, 0, details, identity)

    def _lay(self, path: Path, file: SlideFile, source: Source, supplied: Path | None) -> SlideFile:
        with Slide(path) as slide:
            side = tile_side(path.name, source.mpp, self.spec)
            grid_starts(slide, side, self.spec)  # a giant is refused before any of it is read
            scale = overview_scale(slide, source.mpp)
            overview = read_overview(slide, scale)
            detection = detect_tissue(overview, source.mpp * scale, self.regions.detector)  # it refuses fluorescence
            mask, regions = self._tissue(slide, source, supplied, detection)
            coords, grid = lay_grid(slide, mask, side, self.spec)
            if not supplied:  # a user's mask is obeyed as it is
                clean = detection.free_of_ink(coords, side, slide.sizes[0])
                coords = coords[clean]
                grid = grid[clean]
            quality = {"ink": detection.ink_share, "out_of_focus": out_of_focus_share(slide, source.mpp, coords, side)}
            rings = outline(mask, slide)
            seen = cv2.resize(mask.view(np.uint8), overview.shape[1::-1], interpolation=cv2.INTER_NEAREST) > 0
            source = replace(source, scanner=scanner_of(slide), colour=mean_colour(overview, seen))
        picture = draw_thumbnail(overview, source.width, rings, upright_squares(coords, side))
        thumbnail = self.workspace.save_thumbnail(file.slide, picture)
        if not len(coords):
            problem = f"{supplied.name} covers no tile" if supplied else f"no tissue was found in {path.name}"
            raise SlideError(problem, f"look at {thumbnail}, or lower --min-tissue")
        self.workspace.clear_failure(file.slide, "embed")  # it was of other tiles
        tiles = replace(regions.child(tile_method(self.spec, self.regions), side=side, **quality), count=len(coords))
        outlines = {
            "vertices": np.concatenate([np.empty((0, 2), np.float32), *rings]),
            "ring_ends": np.cumsum([len(ring) for ring in rings], dtype=np.int64),
            "ring_region": np.zeros(len(rings), np.int32),
            "frames": np.eye(2, 3)[None],
        }
        return commit(file, [(regions, outlines), (tiles, _cells(coords, grid))], [regions, tiles], source)
