"""Lets one implementation of each call serve both the blocking and the async client.

Every SDK call is written once, as a coroutine under `@call` or an async generator under `@stream`. The async client
hands it to the caller's event loop. On the blocking client the `Transport` uses `httpx2.Client`, so each await blocks
and none suspends: the call runs to its end in one step, with no event loop and no thread. A call may therefore await
only its `Transport`, and code of ours that does the same. It cannot await another decorated method, which on the
blocking client has already run.
"""

import functools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Coroutine, Generator
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")


class Blocking:
    """Marks a class whose calls block."""


class Awaiting:
    """Marks a class whose calls are awaited."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, without an event loop, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise RuntimeError("a call of the blocking client awaited something that needs an event loop")


def iterate(items: AsyncIterable[T]) -> Generator[T, None, None]:
    """Yield the items of an async generator that never suspends, without an event loop."""
    iterator: Any = aiter(items)
    try:
        while True:
            yield finish(iterator.__anext__())
    except StopAsyncIteration:
        return
    finally:
        finish(iterator.aclose())


def _bind(function: Callable[..., Any], instance: object, drive: Callable[[Any], Any]) -> Any:
    if instance is None:
        return function
    method = MethodType(function, instance)
    if not isinstance(instance, Blocking):
        return method
    return functools.wraps(method)(lambda *args, **kwargs: drive(method(*args, **kwargs)))


class call(Generic[P, T]):  # noqa: N801 - a decorator, like `property`
    """A method that returns its result on a `Blocking` class, and is awaited on an `Awaiting` one."""

    def __init__(self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self._function = function

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return _bind(self._function, instance, finish)


class stream(Generic[P, T]):  # noqa: N801
    """A method for `for` on a `Blocking` class, and for `async for` on an `Awaiting` one."""

    def __init__(self, function: Callable[Concatenate[Any, P], AsyncIterator[T]]) -> None:
        self._function = function

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, Generator[T, None, None]]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, AsyncGenerator[T, None]]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return _bind(self._function, instance, iterate)
