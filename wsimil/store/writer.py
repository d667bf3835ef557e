"""The only writer of slide files: lock, copy, change the copy, fsync, rename."""

import json
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from wsimil.errors import SlideError, StoreError
from wsimil.store.atomic import publish
from wsimil.store.hdf5 import read_hdf5, write_hdf5
from wsimil.store.slide_file import FORMAT_VERSION, Result, SlideFile, Source, checksum, read_records, records_checksum
from wsimil.store.workspace import Workspace

Arrays = Mapping[str, NDArray[Any]]


def commit(
    file: SlideFile,
    added: Sequence[tuple[Result, Arrays]] = (),
    latest: Sequence[Result] = (),
    source: Source | None = None,
    superseded: Collection[Result] = (),
) -> SlideFile:
    """Add results, make `latest` the latest of their kinds and record `source`, all or nothing.

    Results of other writers since `file` was opened are kept. Those of a replaced slide are dropped, as are
    the `superseded`.
    """
    names = [result.name for result in latest]
    if not added and source in (None, file.source) and all(_is_latest(file, result) for result in latest):
        return file
    for result, arrays in added:
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise SlideError(f"{file.slide} has {result.method.kind} that are not finite in float16", "check the model")
    workspace = Workspace.holding(file.path)
    with workspace.lock(file.path.name):
        old = workspace.slide_file(file.slide)
        source = source or old.source
        fresh = {result.name: result for result, _ in added}
        roots = (old.results | fresh).keys()
        if any(not _derives_from(r, source) or _orphaned(r, roots) for r in (*fresh.values(), *latest)):
            raise SlideError(
                f"{file.slide} was replaced or segmented again while it was being worked on", "run the step again"
            )
        kept = _survivors(old, source, list(fresh.values()))
        for result in superseded:
            kept.pop(result.name, None)
        read = {name for r in fresh.values() for name in r.lineage if name in file.results} | set(names)
        if read - kept.keys() - fresh.keys():
            raise SlideError(f"another command removed results of {file.slide} that were in use", "run the steps again")
        order = [name for name in old.order if name in kept | fresh and name not in names] + names
        new = SlideFile(file.path, source, kept | fresh, tuple(order))
        _publish(old, new, added)
    return new


def rewrite(old: SlideFile, without: Collection[Result]) -> None:
    """Publish `old` less some results. The caller has kept other writers out since it opened the file."""
    kept = {name: result for name, result in old.results.items() if result not in without}
    _publish(old, SlideFile(old.path, old.source, kept, tuple(name for name in old.order if name in kept)), ())


def _publish(old: SlideFile, new: SlideFile, added: Sequence[tuple[Result, Arrays]]) -> None:
    try:
        _write(old, new, added, Workspace.holding(new.path))
    except (OSError, RuntimeError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise StoreError(f"cannot write {new.path} ({cause})", "make room or allow writing, and rerun") from None


def _is_latest(file: SlideFile, result: Result) -> bool:
    """Features of all tiles and of selected ones compete to be the latest."""
    features = [name for name in file.order if name.startswith(("embeddings/", "selected/"))]
    return file.latest(result.method.kind) == result and result.name not in features[:-1]


def _derives_from(result: Result, source: Source | None) -> bool:
    return result.method.imported or (source is not None and result.fingerprint == source.fingerprint)


def _orphaned(result: Result, names: Collection[str]) -> bool:
    return result.outlines is not None and result.child(result.method.root).name not in names


def _survivors(old: SlideFile, source: Source | None, added: list[Result]) -> dict[str, Result]:
    """Everything but what `added` supersedes, and what derives from a replaced slide, feature file or outline."""
    renewed = {result.method.id: (result.fingerprint, result.outlines) for result in added}

    def outdated(result: Result) -> bool:
        origin = (result.fingerprint, result.outlines)
        return renewed.get(result.method.root.id, origin) != origin or not _derives_from(result, source)

    names = {result.name for result in added}
    return {name: result for name, result in old.results.items() if name not in names and not outdated(result)}


def _storable(value: Any) -> Any:
    """A path that is not UTF-8 is stored as its bytes, which h5py reads back as the same string."""
    if isinstance(value, str) and any("\udc80" <= letter <= "\udcff" for letter in value):
        return value.encode(errors="surrogateescape")
    return value


def _write(old: SlideFile, new: SlideFile, added: Sequence[tuple[Result, Arrays]], workspace: Workspace) -> None:
    fresh = {result.name for result, _ in added}
    only_adds = bool(old.results) and old.results.keys() <= new.results.keys() - fresh

    def fill(file: h5py.File) -> None:
        if not only_adds and (kept := new.results.keys() - fresh):
            with read_hdf5(old.path) as previous:  # HDF5 never gives back the space of what is deleted
                for name in sorted(kept):
                    previous.copy(name, file, name)
        file.attrs.update(format_version=FORMAT_VERSION, order=json.dumps(new.order))
        if new.source:
            file.attrs.update({name: _storable(value) for name, value in asdict(new.source).items()})
        for result, arrays in added:
            group = file.create_group(result.name)
            group.attrs.update(provenance=json.dumps(asdict(result)), arrays=json.dumps(sorted(arrays)))
            for name, array in arrays.items():
                group.create_dataset(name, data=array).attrs["crc32"] = checksum(array)
        file.attrs["crc32"] = records_checksum(*read_records(file))

    with publish(new.path, workspace.scratch) as temporary:
        if only_adds:
            shutil.copyfile(old.path, temporary)
        write_hdf5(temporary, fill)
