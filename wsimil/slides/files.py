"""Slides as files: finding them, and telling one from another without reading gigabytes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from wsimil.errors import UsageError, some
from wsimil.progress import log
from wsimil.slides.names import SLIDE_SUFFIXES

_SAMPLES = 64
_SAMPLE_BYTES = 2**16


def find_slides(paths: Iterable[Path]) -> Iterator[Path]:
    """Files as they are named, and the slides anywhere under folders."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        files = list(_walk(path, set()))
        slides = [file for file in files if file.name.lower().endswith(tuple(SLIDE_SUFFIXES))]
        if not slides:
            raise UsageError(f"{path} holds no slides", f"slides end in {', '.join(sorted(SLIDE_SUFFIXES))}")
        if others := sorted(set(files) - set(slides)):
            log.info("Passed over in %s, as not slides: %s", path, some(file.name for file in others))
        yield from slides


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not (path / "Slidedat.ini").exists():  # an MRXS slide's data
            yield from _walk(path, visited)


def fingerprint(path: Path) -> str:
    """Hash a file's length and 64 evenly spread blocks, which for a file of up to 4 MiB is all of it."""
    digest = xxhash.xxh3_128()
    parts = sorted(path.with_suffix("").glob("*.dat")) if path.suffix.lower() == ".mrxs" else []
    for part in (path, *parts):
        with part.open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            digest.update(length.to_bytes(8))
            for sample in range(_SAMPLES):
                file.seek(max(0, length - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
