"""One pool of threads for all heavy work, with progress and cancellation between slices."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from epiduck.common import settings

type Runner = Callable[[Callable[[Any], Any], Sequence[Any]], Generator[Any]]

# Front ends add listeners, which are called with a label, the number of completed slices and their total.
listeners: list[Callable[[str, int, int], None]] = []
# A job on a cluster pushes a runner that sends slices to its workers.
runners: list[Runner] = []
# The token of the connection whose statement the current code runs for. It is None outside a UDF.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)

_thread = threading.local()


class Cancelled(Exception):
    """The user stopped the statement."""


def check_cancelled() -> None:
    """Raise if the statement was cancelled. Long loops outside `parallel_map` call this."""
    if (token := cancellation.get()) and token.is_set():
        raise Cancelled


def run_interruptibly[R](work: Callable[[], R]) -> R:
    """Run `work` on a separate thread, so that a cancellation returns at once, even during compilation.

    Cancelled work continues until its next check, and its result is discarded.
    """
    outcome = Future[R]()

    def run_work() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run_work, name="epiduck-function", context=copy_context()).start()
    while not wait([outcome], timeout=0.1).done:
        check_cancelled()
    return outcome.result()


def split_range(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def parallel_map[T, R](work: Callable[[T], R], items: Sequence[T], label: str = "") -> Iterator[R]:
    """Yield `work(item)` for each item in order, using every core.

    An item should take well under a second, since cancellation waits for it. `work` returns its result and
    has no side effects, because on a cluster it runs in another process.
    """
    nested = getattr(_thread, "pooled", False)
    run: Runner = _run_serially if nested or len(items) < 2 else runners[-1] if runners else _run_on_threads
    try:
        with closing(run(work, items)) as results:
            for done, result in enumerate(results):
                check_cancelled()
                if not nested:
                    report_progress(label, done, len(items))
                yield result
    finally:
        if not nested:
            report_progress(label, len(items), len(items))


def report_progress(label: str, done: int, total: int) -> None:
    for listener in listeners:
        listener(label, done, total)


def _run_serially[T, R](work: Callable[[T], R], items: Sequence[T]) -> Generator[R]:
    for item in items:
        yield work(item)


def mark_worker_thread() -> None:
    """Mark this thread as one that runs slices, so that work nested in a slice stays on it."""
    _thread.pooled = True


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(settings.get_thread_count(), "epiduck", mark_worker_thread)


def _run_on_threads[T, R](work: Callable[[T], R], items: Sequence[T]) -> Generator[R]:
    def run_task(item: T) -> R:
        check_cancelled()
        return work(item)

    _limit_blas_threads(+1)
    try:
        yield from map_with_prefetch(
            lambda item: _get_pool().submit(copy_context().run, run_task, item), items, 4 * settings.get_thread_count()
        )
    finally:
        _limit_blas_threads(-1)


def map_with_prefetch[T, R](submit: Callable[[T], Future[R]], items: Iterable[T], prefetch_count: int) -> Generator[R]:
    """Yield each item's result. At most `prefetch_count` items run ahead, which bounds memory."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            check_cancelled()
            pending.append(submit(item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


_blas_lock = threading.Lock()
_blas_limits: list[Any] = []


def _limit_blas_threads(step: int) -> None:
    """Limit BLAS to one thread while the pool is busy, so that the two do not oversubscribe the cores."""
    with _blas_lock:
        if step > 0:
            _blas_limits.append(_get_blas_controller().limit(limits=1, user_api="blas").__enter__())
        else:
            # threadpoolctl lets one thread set the limits until it leaves them as a context.
            _blas_limits.pop().__exit__(None, None, None)


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController()
