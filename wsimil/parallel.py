"""Work on threads, in order and in bounded memory, over input that may still be arriving."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_IDLE_S = 2.0


def in_order(
    function: Callable[[T], R], items: Iterable[T], workers: int, ahead: int = 0, idle: bool = False
) -> Generator[tuple[T, Future[R]] | None, None, None]:
    """Yield each item with its future, running at most `ahead` items (default: two per worker) in front.

    `items` is read on a thread of its own, so that a slow source never holds back finished work.
    With `idle`, None is yielded while that source keeps us waiting.
    """
    started: queue.SimpleQueue[tuple[T, Future[R]] | BaseException] = queue.SimpleQueue()
    room = threading.Semaphore(ahead or 2 * workers)
    pool = ThreadPoolExecutor(workers)

    def feed() -> None:
        try:
            for item in items:
                room.acquire()
                started.put((item, pool.submit(function, item)))
            started.put(StopIteration())
        except BaseException as error:
            started.put(error)

    threading.Thread(target=feed, daemon=True).start()
    try:
        while True:
            try:
                entry = started.get(timeout=_IDLE_S if idle else None)
            except queue.Empty:
                yield None
                continue
            if isinstance(entry, StopIteration):
                return
            if isinstance(entry, BaseException):
                raise entry
            yield entry
            room.release()
    finally:
        pool.shutdown(cancel_futures=True)
        room.release()  # the feeder wakes, finds the pool closed, and ends


def each(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[tuple[T, Future[R]], None, None]:
    """`in_order` for callers with nothing to do while they wait."""
    yield from filter(None, in_order(function, items, workers))
