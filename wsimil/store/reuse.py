"""Finding stored features for new tiles: those of the same slide, place, size and encoder."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from wsimil.errors import SlideError
from wsimil.store.keys import WHOLE_SLIDE, Method
from wsimil.store.slide_file import DamagedFile, Result, SlideFile
from wsimil.store.writer import Arrays

Rows = NDArray[np.intp]


class Match(NamedTuple):
    """`result` holds the features of the new tiles at `rows`, which have these `places`."""

    result: Result
    rows: Rows
    places: NDArray[np.uint64]

    def features(self, file: SlideFile) -> NDArray[np.float16]:
        """The rows are looked up again, since another command may have added to `result` meanwhile."""
        arrays = file.arrays(self.result)
        stored_rows = _look_up(self.places, _stored_places(file, self.result, arrays.__getitem__))
        if (stored_rows < 0).any():
            raise SlideError(f"another command changed the features of {file.slide}", "run the step again")
        return arrays["features"][stored_rows]


def find_matches(file: SlideFile, tiles: Result, method: Method, rows: Rows, seed: str | None = None) -> list[Match]:
    """Stored features by `method` for `rows` of `tiles`, each row at most once. Views must be of `seed`."""
    wanted = _reuse_key(tiles, method, seed)
    candidates = [result for result in _candidates(file, tiles) if wanted and _stored_key(file, result) == wanted]
    if not candidates:
        return []
    places = tile_places(file, tiles)
    matches = []
    for result in candidates:
        stored = np.isin(places[rows], _stored_places(file, result, partial(file.read, result)))
        if stored.any():
            matches.append(Match(result, rows[stored], places[rows[stored]]))
            rows = rows[~stored]
    return matches


def views_seed(file: SlideFile, tiles: Result, views: Method) -> str:
    """What the augmentations of `tiles` are drawn from: that of stored views which could be reused, if there are any.

    All tissue of a slide is augmented alike, so the seed need not depend on the mask.
    """
    if tiles.method.of_structures:
        return tiles.key
    for result in _candidates(file, tiles):
        key = _stored_key(file, result)
        if key and "seed" in key.settings and key == _reuse_key(tiles, views, key.settings["seed"]):
            return str(key.settings["seed"])
    return tiles.fingerprint


def spare_features(file: SlideFile, regions: Result, superseded: Iterable[Result] = ()) -> list[tuple[Result, Arrays]]:
    """The features that committing `regions` would drop, and those `superseded`, as results without tiles."""
    redrawn = [r for r in file.results.values() if r.method.root == regions.method and r.outlines != regions.outlines]
    lost = {result.name for result in (*redrawn, *superseded) if result.name in file.order}
    groups: dict[str, list[Result]] = defaultdict(list)
    keys: dict[str, Method] = {}
    for result in _candidates(file, regions):
        key = _stored_key(file, result)
        if key and (result.name in lost or result.method.kind == "spare"):
            groups[key.id].append(result)
            keys[key.id] = key
    spares = []
    for name, results in groups.items():
        if any(result.name in lost for result in results):
            spares += _joined(file, results, keys[name])
    return spares


def tile_places(file: SlideFile, tiles: Result) -> NDArray[np.uint64]:
    """A number for each tile, which other tiles of its size share only if they show the same pixels."""
    if not tiles.method.of_structures:
        x, y = file.read(tiles, "coords").astype(np.uint64).T
        return (x << np.uint64(32)) + y
    layout = file.layout(tiles)
    described = zip(layout.structures.shapes, layout.counts.tolist(), strict=True)
    hashes = np.array([xxhash.xxh3_64_intdigest(shape.wkb, seed=count) for shape, count in described], np.uint64)
    columns, rows = layout.grid.astype(np.uint64).T
    return hashes[layout.region] ^ ((columns << np.uint64(32)) + rows)


def _candidates(file: SlideFile, made: Result) -> Iterator[Result]:
    """The features of the slide that `made` derives from, as it was then read. The latest come first."""
    for kind in ("embeddings", "selected", "views", "spare"):
        for result in reversed(file.current(kind)):
            if (result.fingerprint, result.mpp) == (made.fingerprint, made.mpp):
                yield result


def _reuse_key(tiles: Result, method: Method, seed: str | None) -> Method | None:
    """All that decides a tile's features besides its slide and place. None if they can serve no other tile."""
    has_views = method.kind == "views"
    if tiles.method == WHOLE_SLIDE or tiles.method.imported or (has_views and tiles.method.of_structures):
        return None
    encoder = method.chain[1] if has_views else method
    settings: dict[str, Any] = {
        "encoder": encoder.settings,
        "size_px": tiles.method.settings["size_px"],
        "side": tiles.details["side"],
        "of_structures": tiles.method.of_structures,
    }
    if has_views:
        settings |= {"views": method.settings["count"], "seed": seed}
    return Method("spare", encoder.version, settings)


def _stored_key(file: SlideFile, result: Result) -> Method | None:
    if result.method.kind == "spare":
        return result.method
    tiles = file.tiles_of(result)
    return _reuse_key(tiles, result.method, result.details.get("seed", tiles.key))


def _look_up(places: NDArray[np.uint64], among: NDArray[np.uint64]) -> Rows:
    """Where each of `places` is, or -1."""
    order = np.argsort(among)
    nearest = order[np.searchsorted(among, places, sorter=order).clip(max=len(order) - 1)]
    return np.where(among[nearest] == places, nearest, -1)


def _stored_places(file: SlideFile, result: Result, read: Callable[[str], NDArray[Any]]) -> NDArray[np.uint64]:
    """The place of each row of `result`, whose arrays `read` gives."""
    if result.method.kind == "spare":
        return read("places")
    places = tile_places(file, file.tiles_of(result))
    return places[read("rows")] if result.method.kind == "selected" else places


def _joined(file: SlideFile, results: Sequence[Result], key: Method) -> list[tuple[Result, Arrays]]:
    try:
        stored = [(result, file.arrays(result)) for result in results]
        places = np.concatenate([_stored_places(file, result, arrays.__getitem__) for result, arrays in stored])
        features = np.concatenate([arrays["features"] for _, arrays in stored])
    except DamagedFile:  # they were about to be dropped in any case
        return []
    places, rows = np.unique(places, return_index=True)
    spare = Result(key, results[0].fingerprint, results[0].mpp, len(rows), results[0].details)
    return [(spare, {"places": places, "features": features[rows]})]
