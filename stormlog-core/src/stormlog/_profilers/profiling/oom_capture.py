"""Give a tracker the flight recorder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stormlog._base.errors import describe
from stormlog._process.signal_handlers import contained
from stormlog._profilers.formats.oom import (
    OOMFlightRecorder,
    OOMFlightRecorderConfig,
    classify_oom_exception,
)
from stormlog._profilers.profiling.listener import log
from stormlog._profilers.profiling.ticker import check_positive
from stormlog._profilers.profiling.tracker import Tracker, TrackingEvent


class CapturesOOM(Tracker):
    last_oom_dump_path: str | None = None

    def _set_up_flight_recorder(
        self, enabled: bool, folder: str, buffer_size: int | None, max_dumps: int, max_total_mb: int
    ) -> None:
        size = self.oom_buffer_size = buffer_size or self._limit
        limits = {"buffer_size": size, "max_dumps": max_dumps, "max_total_mb": max_total_mb}
        for name, limit in limits.items():
            check_positive(f"oom_{name}", limit)
        if enabled:
            _check_writable(folder)
        self._flight = OOMFlightRecorder(OOMFlightRecorderConfig(enabled, folder, **limits))

    def start_tracking(self) -> None:
        if not self.is_tracking:
            self._flight.clear()
        super().start_tracking()

    def _keep(self, event: TrackingEvent) -> None:
        super()._keep(event)
        if self._flight.config.enabled:
            self._flight.record_event(vars(event))

    def handle_exception(
        self,
        exc: BaseException,
        context: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str | None:
        """If `exc` means that memory ran out, record that. Returns the bundle's path, or None."""
        if (reason := classify_oom_exception(exc).reason) is None:
            return None
        details = {"oom_reason": reason}
        self._out_of_memory(
            self._record("error", f"OOM detected ({reason})", details, sample=self._read_now())
        )
        if self._sink:
            self._sink.flush()
        statistics = self.get_statistics() | self._health()
        try:
            path = self._flight.dump(
                reason=reason,
                exception=exc,
                context=context,
                backend=self.backend,
                metadata={"tracker_stats": statistics, **(metadata or {})},
                session_summary=self._session,
            )
        except (OSError, MemoryError) as error:
            log.warning("Cannot write the out-of-memory bundle. %s", describe(error))
            return None
        self.last_oom_dump_path = path or self.last_oom_dump_path
        return path

    def _out_of_memory(self, event: TrackingEvent) -> None:
        pass

    @contextmanager
    def capture_oom(
        self, context: str = "runtime", metadata: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Give an exception from the block to `handle_exception`, then let it go on."""
        try:
            yield
        except Exception as error:
            with contained():
                self.handle_exception(error, context, metadata)
            raise

    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | {
            "oom_flight_recorder_enabled": self._flight.config.enabled,
            "last_oom_dump_path": self.last_oom_dump_path,
        }


def _check_writable(folder: str) -> None:
    """The folder is made for the first bundle, but it would be too late to complain then."""
    nearest = os.path.abspath(folder)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        raise OSError(f"Cannot write bundles to {folder}: {nearest} is not a writable folder.")
