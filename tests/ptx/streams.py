"""Streams and events. Work waits in its stream's queue until someone needs it done."""

from collections import defaultdict, deque

from ptx import Fault


class Mark:
    """One record of an event."""

    is_reached = False


class Streams:
    def __init__(self):
        self._queues = defaultdict(deque)
        self._marks = {}
        # Given the streams that could go on, it says which does. With none, work runs at once.
        self.order = None
        # A stream whose results the host reads without asking, as torch on a CPU does.
        self.watched = None

    def submit(self, stream, work, after=None):
        self._queues[stream].append((work, after))
        if self.order is None:
            self.finish()
        elif stream == self.watched:
            self.finish(stream)

    def record(self, event, stream):
        mark = self._marks[event] = Mark()
        self.submit(stream, lambda: setattr(mark, "is_reached", True))

    def wait(self, event, stream):
        if event not in self._marks:
            raise Fault("a wait for an event that was never recorded does nothing")
        self.submit(stream, lambda: None, self._marks[event])

    @property
    def is_idle(self):
        return not any(self._queues.values())

    def finish(self, stream=None):
        while not self.is_idle if stream is None else self._queues[stream]:
            heads = {s: queue[0][1] for s, queue in self._queues.items() if queue}
            ready = sorted(s for s, after in heads.items() if after is None or after.is_reached)
            if not ready:
                raise Fault("deadlock: every stream waits for another")
            self._queues[(self.order or min)(ready)].popleft()[0]()
