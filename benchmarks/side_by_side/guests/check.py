"""check.py TOOL FILE: fail unless the tool's file shows that it recorded, and say what it holds."""

import json
import sys


def ours(path):
    import stormlog

    recording = stormlog.load(path)
    report = stormlog.analyze(recording)
    if failures := [note for note in report.notes if "failed" in note]:
        sys.exit(failures[0])
    if recording.timeline("python_modules") is None:
        sys.exit("the job had no recorder")
    return {
        "samples": max(len(timeline.values) for timeline in recording.timelines("rss_bytes")),
        "leak_lines": [f.location.line for f in report.findings if f.kind == "leak" and f.location],
    }


def memray(path):
    from memray import FileReader

    if not FileReader(path).metadata.total_allocations:
        sys.exit("memray saw no allocation")
    return {}


if __name__ == "__main__":
    print(json.dumps({"ours": ours, "memray": memray}[sys.argv[1]](sys.argv[2])))
