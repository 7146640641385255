"""Thread pools that are shared fairly among projects, with some threads kept for the controllers."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

ANONYMOUS = ""
working_for: ContextVar[str | None] = ContextVar("working_for", default=None)
"""The project of the current request: ANONYMOUS until that is known, and None outside requests."""

_Call = tuple[Future[Any], Callable[[], Any]]


class SharedThreads(ThreadPoolExecutor):
    """A thread pool that limits how many of its threads requests may take.

    Of `size` threads, all requests together get at most `for_requests`, and those of one project at most `for_one`. A
    thread that comes free goes to the waiting project that has the fewest.
    """

    def __init__(self, name: str, size: int, *, for_requests: int, for_one: int) -> None:
        super().__init__(size, name)
        self._for_requests = for_requests
        self._for_one = for_one
        self._sharing = threading.Lock()
        self._waiting: dict[str, deque[_Call]] = {}
        self._busy = Counter[str]()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call under the current project's limit, or pass it straight to the pool outside a request."""
        if (project := working_for.get()) is None:
            return super().submit(fn, *args, **kwargs)
        future = Future[T]()
        with self._sharing:
            self._waiting.setdefault(project, deque()).append((future, partial(fn, *args, **kwargs)))
            self._start_next()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel the calls that still wait under a project's limit, and shut the pool down."""
        with self._sharing:
            while self._waiting:
                for future, _ in self._waiting.popitem()[1]:
                    future.cancel()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def _start_next(self) -> None:
        """Start a waiting call of the project that has the fewest threads, if the limits allow."""
        project = min(self._waiting, key=self._busy.__getitem__, default=None)
        if project is None or self._busy[project] >= self._for_one or self._busy.total() >= self._for_requests:
            return
        calls = self._waiting.pop(project)
        future, work = calls.popleft()
        if calls:
            self._waiting[project] = calls  # At the end, so that others with as few threads come first.
        super().submit(self._run, project, future, work)
        self._busy[project] += 1

    def _run(self, project: str, future: Future[Any], work: Callable[[], Any]) -> None:
        """Run one call, set its future's result, and hand the thread to the next waiting call."""
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            with self._sharing:
                self._busy[project] -= 1
                if not self._busy[project]:
                    del self._busy[project]
                self._start_next()
