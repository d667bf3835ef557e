"""Locks on side files. The system releases them when their process dies, so none is ever stale.

On a file system without `flock`, and on Windows, leases take their place.
"""

import errno
import math
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from wsimil.progress import log
from wsimil.store.leases import lease

_QUIET_S = 5
_POLL_S = 0.05
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)  # Linux's ENOTSUPP


class _NoFlock(Exception):
    """The system or the file system lacks `flock`."""


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait for the lock, and say so if that takes long."""
    with ExitStack() as held:
        if not _acquire(held, path, sharing=False, patience_s=_QUIET_S):
            log.info("Waiting for another command, which holds %s", path)
            _acquire(held, path, sharing=False, patience_s=math.inf)
        yield


@contextmanager
def shared(path: Path) -> Iterator[None]:
    """A lock that any number hold at once, and that waits only for one who has it `alone`."""
    with ExitStack() as held:
        if not _acquire(held, path, sharing=True, patience_s=0):
            log.info("Waiting for wsimil prune to end")
            _acquire(held, path, sharing=True, patience_s=math.inf)
        yield


@contextmanager
def alone(path: Path, patience_s: float = 0) -> Iterator[bool]:
    """Whether the `shared` lock was free. If so, all others wait until this ends."""
    with ExitStack() as held:
        yield _acquire(held, path, sharing=False, patience_s=patience_s)


def has_flock(path: Path) -> bool:
    """Whether the system's own locks work on `path`, which is created."""
    try:
        with _flock(path, sharing=True):
            return True
    except _NoFlock:
        return False


def _acquire(held: ExitStack, path: Path, sharing: bool, patience_s: float) -> bool:
    """Whether the lock was taken in time. It then lasts as long as `held`."""
    deadline = time.monotonic() + patience_s
    while True:
        with ExitStack() as attempt:
            try:
                taken = attempt.enter_context(_flock(path, sharing))
            except _NoFlock:
                taken = attempt.enter_context(lease(path, sharing))
            if taken:
                held.push(attempt.pop_all())
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(random.SystemRandom().uniform(0, _POLL_S))  # two who ask for a lease at once both give way


@contextmanager
def _flock(path: Path, sharing: bool) -> Iterator[bool]:
    try:
        import fcntl
    except ImportError:
        raise _NoFlock from None
    descriptor = os.open(path, os.O_CREAT | (os.O_RDONLY if sharing else os.O_RDWR), 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if sharing else fcntl.LOCK_EX))
            taken = True
        except BlockingIOError:
            taken = False
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise _NoFlock from None
            raise
        yield taken
    finally:
        os.close(descriptor)
