"""HDF5 through Python's own files.

The library's locks fail on some file systems, and it crashes the process after a write of its own has failed.
"""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py


@contextmanager
def read_hdf5(path: Path) -> Iterator[h5py.File]:
    """The file, with no lock on it, whatever HDF5_USE_FILE_LOCKING says and whoever else has it open."""
    with io.FileIO(path) as stream, h5py.File(stream, "r") as file:
        yield file


def write_hdf5(path: Path, fill: Callable[[h5py.File], None]) -> None:
    """Let `fill` add to the temporary file `path`, which need not exist. A failed write is raised once it is closed."""

    def write() -> None:
        exists = path.exists()
        with _Deferring(path, "r+" if exists else "w+") as stream:
            try:
                with h5py.File(stream, "r+" if exists else "w") as file:
                    fill(file)
            finally:
                if stream.error:
                    raise stream.error

    with ThreadPoolExecutor(1) as thread:  # on the main thread, Ctrl-C could fail a write too
        thread.submit(write).result()


class _Deferring(io.FileIO):
    """Tells HDF5 that every write went well, and keeps the first error."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # its frames would hold HDF5's buffer
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0
