"""Virtual time, and processes that run on it. Each process is an asyncio loop, and one clock steps them all."""

import asyncio
import contextvars
from collections import deque
from heapq import heappop, heappush
from itertools import count

UNIX_START_S = 1_800_000_000


class Call:
    __slots__ = ("arguments", "context", "function", "process")

    def __init__(self, process, function, arguments, context):
        self.process, self.function, self.arguments, self.context = process, function, arguments, context

    def cancel(self):
        self.function = None


class Clock:
    """It is also the services' `apportion_runtime.clock.Clock`. A run ends at the first `failure`."""

    def __init__(self):
        self.now = 0.0
        self.ready, self._timers, self._order = deque(), [], count()
        self.failure = None

    def now_ms(self):
        return UNIX_START_S * 1000 + int(self.now * 1e9) // 10**6

    def monotonic_s(self):
        return self.now

    def after(self, delay_s, function, *arguments):
        """The function runs outside every process, so no crash or freeze can stop it."""
        return self.schedule(self.now + delay_s, Call(None, function, arguments, None))

    def schedule(self, time_s, call):
        # A real clock moves on by itself, so code may wait for a rounding error to pass.
        heappush(self._timers, (max(time_s, self.now + 1e-6), next(self._order), call))
        return call

    def guarded(self, function, *arguments):
        """Run a check inside a service. Its failure ends the run, where an exception would only restart the service."""
        try:
            return function(*arguments)
        except Exception as error:
            self.fail(error)

    def fail(self, error):
        self.failure = self.failure or error

    def run(self, is_done):
        ready, timers, running = self.ready, self._timers, None
        try:
            while not self.failure and (ready or not is_done()):
                if ready:
                    call = ready.popleft()
                else:
                    self.now, _, call = heappop(timers)
                if call.function is None:
                    continue
                if (process := call.process) is None:
                    call.function(*call.arguments)
                elif process.is_frozen:
                    process.backlog.append(call)
                else:
                    if process is not running:
                        asyncio._set_running_loop(running := process)
                    call.context.run(call.function, *call.arguments)
        finally:
            asyncio._set_running_loop(None)
        if failure := self.failure:
            self.failure = None
            raise failure


class Process(asyncio.AbstractEventLoop):
    """A killed process still unwinds its tasks. `require_alive` keeps them from sending or writing anything."""

    def __init__(self, clock, name, random):
        self.clock, self.name, self.random = clock, name, random
        self.is_frozen = self.is_dead = False
        self.backlog, self.tasks = [], {}
        self._context = contextvars.Context()

    def thaw(self):
        self.is_frozen = False
        self.clock.ready.extend(self.backlog)
        self.backlog = []

    def kill(self):
        self.is_dead = True
        self.thaw()
        for task in list(self.tasks):
            task.cancel()

    def require_alive(self):
        if self.is_dead:
            raise asyncio.CancelledError

    def time(self):
        return self.clock.now

    def call_soon(self, callback, *arguments, context=None):
        call = Call(self, callback, arguments, self._context if context is None else context)
        self.clock.ready.append(call)
        return call

    def call_at(self, when, callback, *arguments, context=None):
        return self.clock.schedule(when, Call(self, callback, arguments, self._context if context is None else context))

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.clock.now + delay, callback, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def run_in_executor(self, _, function, *arguments):
        """The function runs at once, and its result arrives after a random delay."""
        future, result = self.create_future(), function(*arguments)
        self.call_later(self.random.choice([0.002, 0.05, 0.5]), settle, future, result)
        return future

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Only the garbage collector calls this, at no set time. `Host` sees the errors that end a service."""


def settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
