"""Turn a recording in memory back into the files of one."""

import json
from collections.abc import Iterator
from typing import Any

import attrs

from stormlog._model.format import (
    EVENTS,
    MANIFEST_FILE,
    RUN_FILE,
    SAMPLES,
    SAMPLES_HEADER,
    Header,
    SeriesDeclared,
    converter,
)
from stormlog._model.recording import Recording, Source

_ROWS_IN_SEGMENT = 250_000


def documents(recording: Recording) -> dict[str, Any]:
    """The JSON files by name, as data. That of an events file is a list."""
    run_id = next((source.manifest.run_id for source in recording._sources), "")
    files = {RUN_FILE: converter.unstructure(Header(run_id=run_id))}
    events: dict[Source, list[Any]] = {source: [] for source in recording._sources}
    for fields, source in recording._events:
        events[source].append({**fields, "time_s": round(fields["time_s"] - source.start_s, 6)})
    last_writers = _last_writers(recording)
    for number, timeline in enumerate(recording.timelines(), 1):
        declared = SeriesDeclared(id=number, series=timeline.series, plugin=timeline.plugin)
        fields = {"kind": declared.kind, **converter.unstructure(declared)}
        events[last_writers[timeline.host]].append(fields)
    for source, own in events.items():
        # Its samples may now be another's, so they no longer show how long it lived.
        own.append({"kind": "last_seen", "time_s": round(source.end_s - source.start_s, 6)})
        folder = _folder(recording, source)
        files[f"{folder}/{MANIFEST_FILE}"] = attrs.asdict(source.manifest)
        files[f"{folder}/{EVENTS.format('000001')}"] = own
    return files


def encoded(name: str, document: Any) -> bytes:
    if name.endswith(".jsonl"):
        return "".join(json.dumps(event) + "\n" for event in document).encode()
    return json.dumps(document, indent=2).encode()


def sample_files(recording: Recording) -> Iterator[tuple[str, bytes]]:
    """They hold numbers only."""
    last_writers = _last_writers(recording)
    for number, timeline in enumerate(recording.timelines(), 1):
        source = last_writers[timeline.host]
        for start in range(0, len(timeline.values), _ROWS_IN_SEGMENT):
            part = slice(start, start + _ROWS_IN_SEGMENT)
            times_s = (timeline.times_s[part] - round(source.start_s, 3)).round(6).tolist()
            rows = zip(times_s, timeline.values[part].tolist(), strict=True)
            text = SAMPLES_HEADER + "".join(f"{t},{number},{value:.17g}\n" for t, value in rows)
            name = SAMPLES.format(f"{number:06}-{start // _ROWS_IN_SEGMENT:06}")
            yield f"{_folder(recording, source)}/{name}", text.encode()


def _last_writers(recording: Recording) -> dict[str, Source]:
    """A timeline may join several writers' readings. Each host's last writer takes them all."""
    return {s.manifest.host: s for s in sorted(recording._sources, key=lambda s: s.end_s)}


def _folder(recording: Recording, source: Source) -> str:
    return f"{source.manifest.writer}-{recording._sources.index(source) + 1}"
