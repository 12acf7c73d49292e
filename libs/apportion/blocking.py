"""The client for programs and notebooks that do not use asyncio.

with Client.connect() as client:
    client.submit([Job(name="hello", queue="research", command=["echo", "hi"])])
    print(client.wait("hello").state)
"""

import atexit
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from apportion.client import Client as _Async
from apportion.wire.loop_thread import LoopThread, Proxy

_P = ParamSpec("_P")
_T = TypeVar("_T")

if TYPE_CHECKING:

    def _call(method: Callable[Concatenate[_Async, _P], Awaitable[_T]]) -> Callable[Concatenate[Any, _P], _T]: ...

    def _loop(
        method: Callable[Concatenate[_Async, _P], AsyncIterator[_T]],
    ) -> Callable[Concatenate[Any, _P], Generator[_T, None, None]]: ...

    def _block(
        method: Callable[Concatenate[_Async, _P], AbstractAsyncContextManager[_T]],
    ) -> Callable[Concatenate[Any, _P], AbstractContextManager[_T]]: ...


class Client(Proxy):
    """It has every method of `apportion.client.Client`, without `await`. Any number of threads may share it.

    The async client runs in a thread of its own, which keeps the connection alive between calls.
    """

    def __init__(self, thread: LoopThread) -> None:
        super().__init__(thread, thread.value)
        atexit.register(thread.close)

    @classmethod
    def connect(cls, url: str | None = None, *, retry_s: float = 3) -> Self:
        """Without a URL, finds the cluster as the command line does. Use it in `with`, or call `close` later."""
        return cls(LoopThread(_Async.connect(url, retry_s=retry_s)))

    def close(self) -> None:
        """Calls that still wait, and later ones, raise `UnavailableError`. Jobs go on."""
        atexit.unregister(self._thread.close)
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if TYPE_CHECKING:  # These only lend their signatures. A method that is not listed works too, with the type Any.
        apply, submit = _call(_Async.apply), _call(_Async.submit)
        cancel, delete = _call(_Async.cancel), _call(_Async.delete)
        update, pause, resume = _call(_Async.update), _call(_Async.pause), _call(_Async.resume)
        requeue, rerun, submit_script = _call(_Async.requeue), _call(_Async.rerun), _call(_Async.submit_script)
        job, jobs, wait = _call(_Async.job), _call(_Async.jobs), _call(_Async.wait)
        queues, nodes, reservations = _call(_Async.queues), _call(_Async.nodes), _call(_Async.reservations)
        history, actions, usage = _call(_Async.history), _call(_Async.actions), _call(_Async.usage)
        cordon, uncordon, drain = _call(_Async.cordon), _call(_Async.uncordon), _call(_Async.drain)
        delete_nodes, snapshot = _call(_Async.delete_nodes), _call(_Async.snapshot)
        logs, events = _call(_Async.logs), _loop(_Async.events)
        exec, forward, output_files = _call(_Async.exec), _block(_Async.forward), _call(_Async.output_files)
