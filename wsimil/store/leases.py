"""Locks for file systems without `flock`. What a killed command or a copied workspace leaves behind never blocks.

Whoever wants a lock first creates a lease file of their own, and then looks for a rival's. Of two who do so at once,
at least one sees the other. The file's name says all about it, so it is never seen half written.
"""

import os
import platform
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from wsimil.store.keys import digest

RENEWAL_S = 5.0
EXPIRY_S = 60.0  # the holder is on another machine, and has stopped renewing
_PROCESS_IDS = Path("/proc/self/ns/pid")


class _Lease(NamedTuple):
    """The parts of a lease file's name. Its folder has a `place` and an `inode`, and a copy of it has neither."""

    lock: str
    mode: str
    place: str
    inode: str
    machine: str
    process: str
    token: str


@contextmanager
def lease(lock: Path, sharing: bool) -> Iterator[bool]:
    """Whether `lock` was free, or with `sharing` held by other sharers alone. This never waits."""
    folder = lock.parent / "leases"
    folder.mkdir(exist_ok=True)
    mine = _Lease(
        lock=digest(lock.name),
        mode="shared" if sharing else "exclusive",
        place=digest(str(folder.resolve())),
        inode=str(folder.stat().st_ino),
        machine=_machine(),
        process=str(os.getpid()),
        token=uuid.uuid4().hex,
    )
    path = folder / ".".join(mine)
    ended = threading.Event()
    try:
        path.touch(exist_ok=False)
        free = not _has_rival(path, mine)
        if free:
            threading.Thread(target=_renew, args=(path, ended), daemon=True).start()
        yield free
    finally:
        ended.set()
        path.unlink(missing_ok=True)


def _has_rival(path: Path, mine: _Lease) -> bool:
    now = path.stat().st_mtime  # by the file server's clock, which all machines share
    for other in path.parent.glob(f"{mine.lock}.*"):
        parts = other.name.split(".")
        if other == path or len(parts) != len(mine):
            continue
        theirs = _Lease(*parts)
        with suppress(FileNotFoundError):  # it has just been given up
            if _is_abandoned(theirs, mine, now - other.stat().st_mtime):
                with suppress(PermissionError):
                    other.unlink()
            elif "exclusive" in (mine.mode, theirs.mode):
                return True
    return False


def _is_abandoned(theirs: _Lease, mine: _Lease, age_s: float) -> bool:
    copied = theirs.place != mine.place and theirs.inode != mine.inode
    killed = theirs.machine == mine.machine and _has_ended(theirs.process)
    return copied or killed or age_s > EXPIRY_S


def _has_ended(process: str) -> bool:
    if os.name != "posix":  # on Windows, signal 0 is Ctrl-C
        return False
    try:
        os.kill(int(process), 0)
    except (ProcessLookupError, ValueError):
        return True
    except PermissionError:  # it is another user's
        return False
    return False


def _machine() -> str:
    """The same for processes that can see each other. Containers on one host cannot."""
    return digest(platform.node(), _PROCESS_IDS.stat().st_ino if _PROCESS_IDS.exists() else None)


def _renew(path: Path, ended: threading.Event) -> None:
    while not ended.wait(RENEWAL_S):
        with suppress(OSError):
            os.utime(path)
