"""The blocking stand-ins, on an object with every kind of async method that a client could gain."""

import _thread
import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from apportion.errors import UnavailableError
from apportion.wire.loop_thread import LoopThread, Proxy
from tests.support.waiting import wait_until


class Session:
    port = 8080

    def where(self):
        return threading.current_thread().name

    async def read(self):
        return b"output"

    async def __aiter__(self):
        yield b"line"


class Service:
    def __init__(self):
        self.log, self.is_waiting = [], threading.Event()

    @asynccontextmanager
    async def noting(self, what, value=None):
        task = asyncio.current_task()
        try:
            yield value
        finally:
            await asyncio.sleep(0.01)
            self.log.append(what if asyncio.current_task() is task else "left in another task")

    async def echo(self, value):
        return value

    async def is_session(self, value):
        return isinstance(value, Session)

    async def call_back(self, function):
        return function()

    async def hang(self):
        async with self.noting("hang"):
            self.is_waiting.set()
            await asyncio.Event().wait()

    async def count(self, then=None):
        async with self.noting("count"):
            for number in range(3):
                yield number
            if then == "fail":
                raise KeyError("in the generator")
            if then == "hang":
                await self.hang()

    @asynccontextmanager
    async def session(self, refused=False):
        if refused:
            raise KeyError("refused")
        async with self.noting("session"):
            yield Session()


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def thread(service, caplog):
    thread = LoopThread(service.noting("connection", service))
    yield thread
    thread.close()
    assert service.log[-1] == "connection"
    assert "apportion-client" not in [it.name for it in threading.enumerate()]
    assert not caplog.get_records("call")


@pytest.fixture
def proxy(thread):
    return Proxy(thread, thread.value)


async def test_it_works_inside_a_running_loop_and_from_threads(proxy):
    assert proxy.echo(value=1) == 1
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(proxy.echo, range(200))) == list(range(200))
    assert "echo" in dir(proxy)
    assert not hasattr(proxy, "missing")


def test_a_generator_ends_fails_and_is_closed_when_it_is_dropped(proxy, service):
    assert list(proxy.count()) == [0, 1, 2]
    with pytest.raises(KeyError, match="in the generator"):
        list(proxy.count("fail"))
    assert next(proxy.count()) == 0
    assert service.log == ["count"] * 3


def test_a_context_manager_gives_an_object_whose_methods_block_too(proxy, service):
    with proxy.session() as session:
        assert (session.port, session.read(), list(session)) == (8080, b"output", [b"line"])
        assert session.where() == "apportion-client"
        assert proxy.is_session(session)
    for error in ValueError, KeyboardInterrupt, SystemExit:
        with pytest.raises(error), proxy.session():
            raise error
    assert service.log == ["session"] * 4
    with pytest.raises(KeyError, match="refused"), proxy.session(refused=True):
        pass


@pytest.mark.parametrize("wait", [lambda it: it.hang(), lambda it: list(it.count("hang"))], ids=["call", "generator"])
def test_ctrl_c_cancels_the_call_and_leaves_the_client_usable(proxy, service, wait):
    threading.Thread(target=lambda: service.is_waiting.wait() and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        wait(proxy)
    wait_until(lambda: "hang" in service.log)
    assert proxy.echo(1) == 1


@pytest.mark.parametrize("wait", [lambda it: it.hang(), lambda it: list(it.count("hang"))], ids=["call", "generator"])
def test_closing_ends_the_calls_that_wait_before_the_connection(thread, proxy, service, wait):
    with ThreadPoolExecutor() as pool, proxy.session():
        waiting = pool.submit(wait, proxy)
        service.is_waiting.wait()
        thread.close()
        with pytest.raises(UnavailableError, match="has been closed"):
            waiting.result()
    assert {"hang", "session"} <= set(service.log[:-1])
    with pytest.raises(UnavailableError, match="has been closed"):
        proxy.echo(1)


def test_a_lazy_argument_may_use_the_client_but_a_callback_is_told_that_it_may_not(proxy):
    assert proxy.echo(proxy.echo(it) for it in proxy.count()) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="would wait for itself"):
        proxy.call_back(lambda: proxy.echo(1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_told_to_connect_again(thread, proxy):
    if not (child := os.fork()):
        try:
            thread.close()
            proxy.echo(1)
        except RuntimeError as error:
            os._exit("connect again" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert proxy.echo(1) == 1
