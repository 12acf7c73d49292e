"""An event loop in a thread of its own, and blocking stand-ins for the async things that live on it.

What a call returns decides how it is adapted, so nothing here knows the client's methods:

    an awaitable              is waited for
    an async generator        becomes a generator
    any other async object    gets a `Proxy`, which works in `with` and `for`, and whose methods are adapted likewise
"""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent import futures
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import cache, partial, wraps
from types import GeneratorType
from typing import Any, TypeVar

from apportion.errors import UnavailableError

T = TypeVar("T")
_WAKE_EVERY_S = 0.2  # A signal that the kernel hands to another thread does not end a wait.
_CLEAN_UP_WITHIN_S = 5
_CLOSED = "no connection: the client has been closed"
_END: Any = object()


class LoopThread:
    """It keeps `resource` entered until `close`. Raises what entering it raises."""

    def __init__(self, resource: AbstractAsyncContextManager[object]) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._lock, self._is_closed = threading.RLock(), False
        entered = futures.Future[object]()
        self._main = self._loop.create_task(self._hold(resource, entered))
        self._calls: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="apportion-client", daemon=True)
        self._thread.start()
        try:
            self.value = _result(entered)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Calls that still wait raise UnavailableError."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                with suppress(RuntimeError):  # The loop has ended already if the resource could not be entered.
                    self._loop.call_soon_threadsafe(self._main.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def call(self, function: Callable[..., object], /, *arguments: object, **keywords: object) -> Any:
        """Even a plain function runs on the loop, since the objects there are not safe for threads."""
        given = {name: _for_the_loop(it) for name, it in keywords.items()}
        bound = partial(function, *map(_for_the_loop, arguments), **given)

        async def run() -> object:
            return await result if inspect.isawaitable(result := bound()) else result

        return self.adapted(self.wait(self.start(run())))

    def adapted(self, value: object) -> Any:
        if isinstance(value, AsyncGenerator):
            return self.iterate(value)
        if _is_async(type(value)):  # type: ignore[arg-type]
            return Proxy(self, value)
        return tuple(map(self.adapted, value)) if type(value) is tuple else value

    def iterate(self, items: AsyncIterable[object]) -> Generator[Any, None, None]:
        with self.entered(_stepping(items)) as next_item:
            while (item := self.wait(self.start(next_item()))) is not _END:
                yield self.adapted(item)

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """One task enters it and leaves it, as task groups and timeouts require."""
        entered, left = futures.Future[T](), futures.Future[BaseException | None]()

        async def hold() -> None:
            try:
                async with manager as value:
                    entered.set_result(value)
                    if error := await asyncio.shield(asyncio.wrap_future(left)):
                        raise error
            except Exception as error:
                if entered.done():
                    raise
                entered.set_exception(error)

        holding = self.start(hold())
        holding.add_done_callback(lambda _: entered.cancel())
        try:
            value = self.wait(entered)
        except BaseException:
            holding.cancel()
            raise
        try:
            yield value
        except Exception as error:
            left.set_result(error)
            if not self._may_wait():
                raise
            self.wait(holding)
        except BaseException:  # Ctrl-C, or a generator that is dropped. Neither may be raised inside the loop.
            left.set_result(asyncio.CancelledError())
            if self._may_wait():
                with suppress(futures.CancelledError, Exception):
                    holding.result(_CLEAN_UP_WITHIN_S)
            raise
        else:
            left.set_result(None)
            if self._may_wait():
                self.wait(holding)

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            with self._lock:
                if not self._is_closed:
                    return asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)
        work.close()
        if self._is_closed:
            raise UnavailableError(_CLOSED)
        if os.getpid() != self._pid:
            raise RuntimeError("a client does not survive a fork; connect again in the new process")
        raise RuntimeError("a callback may not use the client that calls it, since it would wait for itself")

    def wait(self, future: futures.Future[T]) -> T:
        try:
            return _result(future)
        except futures.CancelledError:
            raise UnavailableError(_CLOSED) from None
        finally:
            future.cancel()

    def _may_wait(self) -> bool:
        """The garbage collector closes a generator in whichever thread it runs, and at any time."""
        return not self._is_closed and os.getpid() == self._pid and threading.current_thread() is not self._thread

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._main]))

    async def _hold(self, resource: AbstractAsyncContextManager[object], entered: futures.Future[object]) -> None:
        try:
            async with resource as value:
                entered.set_result(value)
                try:
                    await self._loop.create_future()
                finally:
                    if self._calls:  # They may need the resource to clean up.
                        for call in self._calls:
                            call.cancel()
                        await asyncio.wait(self._calls, timeout=_CLEAN_UP_WITHIN_S)
        except Exception as error:
            if not entered.done():
                entered.set_exception(error)

    async def _tracked(self, work: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return await work


class Proxy:
    """An object of the loop, with its attributes and with blocking methods, for use in any other thread."""

    _thread: LoopThread
    _target: Any

    def __init__(self, thread: LoopThread, target: object) -> None:
        self._thread, self._target, self._blocks = thread, target, list[Any]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._target, name)
        if not inspect.isroutine(found):
            return self._thread.adapted(found)

        @wraps(found)
        def blocking(*arguments: object, **keywords: object) -> Any:
            return self._thread.call(found, *arguments, **keywords)

        return blocking

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(self._target) if not name.startswith("_"))})

    def __iter__(self) -> Generator[Any, None, None]:
        return self._thread.iterate(aiter(self._target))

    def __enter__(self) -> Any:
        block = self._thread.entered(self._target)
        value = block.__enter__()
        self._blocks.append(block)
        return self._thread.adapted(value)

    def __exit__(self, *failure: Any) -> Any:
        return self._blocks.pop().__exit__(*failure)


@asynccontextmanager
async def _stepping(items: AsyncIterable[T]) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, T]], None]:
    """Yields a function for the next item, or `_END`. One task takes all of them, and only when each is asked for."""
    asked, iterator = asyncio.Queue[asyncio.Future[T]](), aiter(items)

    async def step() -> None:
        try:
            while True:
                answer = await asked.get()
                taken = await anext(iterator, _END)
                if not answer.done():
                    answer.set_result(taken)
        finally:
            if isinstance(iterator, AsyncGenerator):
                await iterator.aclose()

    async def next_item() -> T:
        asked.put_nowait(answer := asyncio.Future[T]())
        either: list[asyncio.Future[Any]] = [answer, stepper]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            stepper.result()
        return answer.result()

    stepper = asyncio.create_task(step())
    try:
        yield next_item
    finally:
        stepper.cancel()
        await asyncio.gather(stepper, return_exceptions=True)


def _result(future: futures.Future[T]) -> T:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_WAKE_EVERY_S)
    return future.result()


def _for_the_loop(argument: object) -> object:
    """A lazy argument is read in the caller's thread, since it may be slow, or use the client itself."""
    if isinstance(argument, Proxy):
        return argument._target
    return list(argument) if isinstance(argument, GeneratorType | map | filter) else argument


@cache
def _is_async(kind: type) -> bool:
    members = (it for base in kind.__mro__ for it in vars(base).values())
    return hasattr(kind, "__aiter__") or any(
        inspect.iscoroutinefunction(it) or inspect.isasyncgenfunction(it) for it in members
    )
