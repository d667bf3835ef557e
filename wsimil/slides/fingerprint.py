"""Telling one slide from another without reading gigabytes."""

import os
from pathlib import Path

import xxhash

_SAMPLES = 64
_SAMPLE_BYTES = 2**16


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
