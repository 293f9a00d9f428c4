"""A discrete-event loop that runs coroutines in simulated time."""

from collections.abc import Callable, Coroutine, Generator
from heapq import heappop, heappush
from itertools import count
from typing import Any

type Callback = Callable[[], object]


class Suspension:
    """Suspends the awaiting coroutine, and passes the callback that resumes it to `register`."""

    def __init__(self, register: Callable[[Callback], object]) -> None:
        self.register = register

    def __await__(self) -> Generator["Suspension"]:
        yield self


class SimulatedClock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callback]] = []
        self._event_ids = count()
        self._processes: set[Coroutine[Any, Any, None]] = set()

    def now_us(self) -> int:
        return int(self.now_s * 1e6)

    def call_later(self, delay_s: float, callback: Callback) -> None:
        heappush(self._events, (self.now_s + delay_s, next(self._event_ids), callback))

    def sleep(self, delay_s: float) -> Suspension:
        return Suspension(lambda resume: self.call_later(delay_s, resume))

    def start_process(self, process: Coroutine[Any, Any, None]) -> None:
        """Run `process`, which may await only `Suspension` objects."""

        def resume() -> None:
            try:
                suspension = process.send(None)
            except StopIteration:
                self._processes.remove(process)
            else:
                suspension.register(resume)

        self._processes.add(process)
        self.call_later(0, resume)

    def run(self) -> None:
        """Process events until none is left, then close the unfinished processes."""
        try:
            while self._events:
                self.now_s, _, callback = heappop(self._events)
                callback()
        finally:
            while self._processes:
                self._processes.pop().close()

    def stop(self) -> None:
        self._events.clear()
