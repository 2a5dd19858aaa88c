"""Take censuses of the test's own process, with a step of a job in between."""

import threading
import time
from contextlib import contextmanager

from stormlog._escalation import naming
from stormlog._escalation.census import ALL_GENERATIONS, Elsewhere, Surveyor
from stormlog._escalation.compare import Comparison
from stormlog._escalation.escalator import inspectors_of
from stormlog._escalation.lines import LineWatch
from stormlog._escalation.probes import ProbeMaker
from stormlog._escalation.tracing import tracing
from stormlog._plugins import discover
from support import wait_until


def _fail(inspector, error):
    raise error


class Censuses:
    def __init__(self, wide=False):
        self.surveyor = Surveyor(inspectors=list(inspectors_of(discover())), failed=_fail)
        self.comparison, self.elsewhere = Comparison(), Elsewhere() if wide else None

    def take(self, **options):
        carriers = self.comparison.carriers
        snapshot = self.surveyor.take(
            time.sleep, elsewhere=self.elsewhere, carriers=carriers, **options
        )
        self.comparison.add(snapshot)
        return snapshot

    def groups(self, device="host"):
        suspects = [s for s in self.comparison.suspects(device) if s.is_confirmed]
        return naming.grouped(suspects, device)

    def gains(self, step, *, steps=4, censuses=4, device="host"):
        """What gains most while `step` is called, largest first."""
        for _ in range(censuses):
            for _ in range(steps):
                step()
            self.take()
        return [group.gain(device, group.span_s) for group in self.groups(device)]

    @contextmanager
    def watching(self):
        """Trace the top holder from another thread, as the escalation does."""
        probe = ProbeMaker(self.comparison, self.surveyor.inspectors, ALL_GENERATIONS).probe(
            self.groups()[0]
        )
        watch = LineWatch([probe], allowance_s=60, longest_s=60)
        del probe
        started, over = threading.Event(), threading.Event()

        def trace():
            with tracing(watch, self.surveyor.shield):
                started.set()
                over.wait()

        thread = threading.Thread(target=trace)
        thread.start()
        wait_until(started.is_set)
        try:
            yield watch
        finally:
            over.set()
            thread.join()

    def line(self, step):
        """The source of the line at which the top holder grows."""
        with self.watching() as watch:
            for _ in range(4):
                step()
        (location,) = watch.locations()
        return location and location.source


def held(name, device="host"):
    """The holder of that name, in a census taken now."""
    nodes = Censuses().take().nodes[1:]
    (holder,) = [h for n in nodes if (h := naming.holder(n, device)).name == name]
    return holder
