"""Publishing files so that a crash leaves the old version or the new one, and never a mixture."""

import errno
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_NAME_BYTES = 255
_ANY_TEMPORARY = ".????????.tmp"


def fitted_name(stem: str, suffix: str) -> str:
    """`stem + suffix`. If no file may have so long a name, a hash of `stem` replaces its end."""
    if len(os.fsencode(stem + suffix)) <= MAX_NAME_BYTES:
        return stem + suffix
    ending = f"~{hashlib.sha256(os.fsencode(stem)).hexdigest()[:16]}{suffix}"
    start = os.fsencode(stem)[: MAX_NAME_BYTES - len(os.fsencode(ending))]
    return start.decode(errors="ignore") + ending


@contextmanager
def publish(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, then fsync it and rename it to `path`.

    `scratch` is a folder on the same file system. A caller that names one holds `path`'s lock, so what
    killed writers left there is removed.
    """
    folder = scratch or path.parent
    for needed in {folder, path.parent}:
        needed.mkdir(parents=True, exist_ok=True)
    if scratch:
        start = fitted_name(f".{path.name}", _ANY_TEMPORARY).removesuffix(_ANY_TEMPORARY)
        for leftover in scratch.glob(glob.escape(start) + _ANY_TEMPORARY):
            leftover.unlink(missing_ok=True)
    temporary = folder / fitted_name(f".{path.name}", f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows opens no folder, and syncs only what is open for writing
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems sync no folders
            raise
    finally:
        os.close(descriptor)


def write_bytes(path: Path, content: bytes, scratch: Path | None = None) -> None:
    with publish(path, scratch) as temporary:
        temporary.write_bytes(content)


def copy_file(source: Path, path: Path, scratch: Path | None = None) -> None:
    """Copy a file that is never modified, which a link does without taking room."""
    with publish(path, scratch) as temporary:
        try:
            temporary.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary)


def write_json(path: Path, content: Any, scratch: Path | None = None) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n", scratch)
