"""NATS, with messages that are lost, repeated and delayed. They are encoded as on the real bus."""

from collections import defaultdict
from random import Random
from typing import NamedTuple

from apportion.errors import ApportionError, BadInputError, UnavailableError, from_code
from apportion_protocol.bodies import decode, encode
from tests.fault_simulation.clock import settle

MAX_DELAY_S = 30


class FaultRates(NamedTuple):
    """The probability of each fault, for each message."""

    loss: float = 0
    repeat: float = 0
    delay: float = 0


class Network:
    """A test may set `scripted_delays` to choose the delays of some requests. It returns None for the others.

    It may also set `loses_reply`, and add a sender and a server to `cannot_reach`.
    """

    def __init__(self, clock, seed, tally):
        self.clock, self.rates, self.tally = clock, FaultRates(), tally
        self.subscribers = defaultdict(list)
        self.cut_until = defaultdict(float)  # By host. The server's own is "nats".
        self.scripted_delays = lambda sender, subject, message: None
        self.loses_reply, self.cannot_reach = lambda subject: False, set()
        self._seed, self._links = seed, {}

    def link(self, *ends):
        """Each link has its own random numbers, so that the order of a set of subjects does not change a run."""
        if ends not in self._links:
            self._links[ends] = _Link(Random(f"{self._seed} {ends}"))
        return self._links[ends]

    def draw_delays(self, link):
        """The delay of each copy of a message: none if it is lost, and two if it is repeated."""
        chance, rates = link.random.random, self.rates
        delays = [0.001 + chance() * 0.02]
        if (drawn := chance()) < rates.loss:
            self.tally["fault: message lost"] += 1
            return []
        if drawn < rates.loss + rates.repeat:
            self.tally["fault: message repeated"] += 1
            delays.append(chance() ** 3 * MAX_DELAY_S)
        elif drawn < rates.loss + rates.repeat + rates.delay:
            self.tally["fault: message delayed"] += 1
            delays[0] += chance() ** 2 * MAX_DELAY_S
        return delays

    def send(self, link, delays, sender, receiver, function, *arguments):
        if not self.is_cut(sender.process):
            link.sent += 1
            for delay_s in delays:
                self.clock.after(delay_s, self._arrive, link, link.sent, receiver, function, arguments)

    def _arrive(self, link, number, receiver, function, arguments):
        if receiver.is_open and not self.is_cut(receiver.process):
            if number < link.arrived:
                self.tally["fault: messages reordered"] += 1
            link.arrived = max(number, link.arrived)
            receiver.process.call_soon(function, *arguments)

    def is_cut(self, process):
        return self.clock.now < max(self.cut_until[process.name], self.cut_until["nats"])


class _Link:
    def __init__(self, random):
        self.random, self.sent, self.arrived = random, 0, 0


class Bus:
    """Stands for `apportion_runtime.bus.Bus`. Every subscriber gets a request, and the first reply counts."""

    def __init__(self, network, process, caller):
        self._network, self.process, self._caller = network, process, caller
        self._subscriptions, self._answering, self._is_closed = [], {}, False

    @property
    def is_open(self):
        return not (self._is_closed or self.process.is_dead)

    def is_connected(self):
        return self.is_open and not self._network.is_cut(self.process)

    def close(self):
        self._is_closed = True
        for subject, subscription in self._subscriptions:
            self._network.subscribers[subject].remove(subscription)
        for task in list(self._answering):
            task.cancel()

    async def serve(self, subject, handle, **_):
        await self.serve_as(subject, lambda _, message: handle(message))

    async def serve_as(self, subject, handle, **_):
        async def answer(caller, body, reply):
            try:
                outcome = encode(await handle(caller, decode(subject.body, body)))
            except ApportionError as error:
                outcome = from_code(error.code, str(error))
            except ConnectionError:
                outcome = ApportionError("the service failed")
            except Exception as error:
                self._network.clock.fail(error)
                return
            if self.is_open:
                reply(outcome)

        def receive(*request):
            if self.is_open:
                task = self.process.create_task(answer(*request))
                self._answering[task] = None
                task.add_done_callback(self._answering.pop)

        self._subscribe(subject, receive)

    async def listen(self, subject, handle):
        def receive(body):
            try:
                handle(decode(subject.body, body))
            except BadInputError as error:
                self._network.clock.fail(error)

        self._subscribe(subject, receive)

    async def ask(self, subject, message, *, timeout_s=10):
        self.process.require_alive()
        network, answer, body = self._network, self.process.create_future(), encode(message)
        servers = [each for each in network.subscribers[subject] if each[0].is_open]
        for server, receive in servers:
            link = network.link(self.process.name, subject, server.process.name)
            there, back = network.draw_delays(link), network.draw_delays(link)
            if (scripted := network.scripted_delays(self.process.name, subject, message)) is not None:
                there = scripted
            there = [] if (self.process.name, server.process.name) in network.cannot_reach else there
            back = [] if network.loses_reply(subject) else back

            def respond(outcome, server=server, back=back):
                network.send(_Link(None), back, server, self, settle, answer, outcome)

            network.send(link, there, self, server, receive, self._caller, body, respond)
        timer = self.process.call_later(timeout_s if servers else 0.001, _give_up, answer, subject)
        try:
            return decode(subject.reply, await answer)
        finally:
            timer.cancel()

    async def publish(self, subject, message=None):
        self.process.require_alive()
        network, body = self._network, encode(message)
        for listener, receive in network.subscribers[subject]:
            link = network.link(self.process.name, subject, listener.process.name)
            network.send(link, network.draw_delays(link), self, listener, receive, body)

    async def flush(self):
        pass

    async def announce_ready(self, service, detail="ready"):
        pass

    def _subscribe(self, subject, receive):
        self._subscriptions.append((subject, (self, receive)))
        self._network.subscribers[subject].append((self, receive))


def _give_up(answer, subject):
    settle(answer, UnavailableError(f"no answer on {subject}"))
