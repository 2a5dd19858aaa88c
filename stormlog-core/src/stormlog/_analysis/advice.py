"""Add a framework's own remedies to the general advice for a cause."""

from collections.abc import Collection, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import attrs

from stormlog._analysis.settings_advice import SETTINGS_ADVICE
from stormlog._model.events import Advice, AllocatorSeen, DeviceSeen, TechniqueSeen, Unmeasured
from stormlog._model.recording import Recording
from stormlog._plugins.discovery import discover


@attrs.define(slots=False)
class Advisor:
    """It goes by the advice that was `stored`, and asks the installed plugins if that has none."""

    stored: Sequence[Advice] = ()
    # An allocator's, each as "NAME=value", and the techniques that the job was seen to use.
    settings: Collection[str] = ()
    # Those that described an allocator in the job, or said why they could not.
    plugins: Collection[str | None] = ()

    @classmethod
    def of(cls, recording: Recording) -> "Advisor":
        if recording not in _advisors:
            # Each of the job's processes has stored the same.
            stored = {
                attrs.evolve(a, time_s=0, process=None): None for a in recording.events(Advice)
            }
            settings = {
                s for seen in recording.events(AllocatorSeen) for s in seen.settings.split()
            }
            settings |= {seen.name for seen in recording.events(TechniqueSeen)}
            spoken = [*recording.events(DeviceSeen), *recording.events(Unmeasured)]
            plugins = {event.plugin for event in spoken}
            _advisors[recording] = cls(list(stored), settings, plugins)
        return _advisors[recording]

    def on(
        self,
        cause: str,
        framework: str | None,
        facts: Collection[str] = (),
        calls: Collection[str] = (),
    ) -> list[str]:
        """`framework` is a plugin or a package. `facts` are settings, or the kind of device.

        `calls` are the native functions that were seen to allocate.
        """
        if framework is None:
            return []
        known = (
            _about(framework, self.stored)
            or _about(framework, self._installed)
            or _about(framework, SETTINGS_ADVICE)
        )
        return _texts(known, cause, {*self.settings, *facts}, calls)

    def of_all_frameworks(self, cause: str) -> list[str]:
        """Of those that the job used."""
        known = self.stored or [each for each in self._installed if each.plugin in self.plugins]
        return _texts(known, cause, set(self.settings))

    @cached_property
    def _installed(self) -> list[Advice]:
        return [
            attrs.evolve(advice, plugin=plugin.name)
            for plugin in discover()
            for advice in plugin.gather("stormlog_advice", Advice)
        ]


_advisors: WeakKeyDictionary[Recording, Advisor] = WeakKeyDictionary()


def _about(framework: str, advice: Sequence[Advice]) -> list[Advice]:
    of_package = [each for each in advice if framework in each.packages]
    return of_package or [each for each in advice if each.plugin == framework]


def _texts(
    advice: Sequence[Advice], cause: str, facts: set[str], calls: Collection[str] = ()
) -> list[str]:
    return [
        each.text
        for each in advice
        if each.cause == cause and facts.isdisjoint(each.unless)
        if not each.native_calls or any(w in call for w in each.native_calls for call in calls)
    ]
