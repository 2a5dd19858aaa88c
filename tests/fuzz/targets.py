"""Each parser, and what must hold whatever it is given. A check says whether it was accepted."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

from fuzz import seeds

import stormlog
from stormlog._analysis.advice import Advisor
from stormlog._analysis.oom.verdict import oom_finding
from stormlog._analysis.oom_text.message import parse_oom
from stormlog._base.sizes import parse_size
from stormlog._readers.plain_pickle import NotPlainError, load_plain
from stormlog._reports.layout import report_blocks
from stormlog._reports.terminal import print_blocks

_FILE_NAME = re.compile(rb"(?:[\w-]{1,60}/)?[\w-]{1,60}\.\w{1,6}")


def _analyse(path):
    try:
        recording = stormlog.load(path)
    except stormlog.StormlogError as error:
        # A reader's own exception is caught at the plugin's boundary, but is a crash all the same.
        if error.__cause__ or re.search(r"Plugin \w+ failed|not enough memory to hold", str(error)):
            raise
        return False
    report = stormlog.analyze(recording)
    assert not [note for note in report.notes if re.match(r"Plugin \w+ failed", note)], report.notes
    json.dumps(report.to_dict(), allow_nan=False)
    with contextlib.redirect_stdout(io.StringIO()):
        print_blocks(report_blocks(report))
    return True


def as_file(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(data)
        return _analyse(Path(folder, "input"))


def as_folder(data):
    with tempfile.TemporaryDirectory() as folder:
        for file in data.split(seeds.NEXT_FILE):
            name, _, content = file.partition(b"\n")
            if _FILE_NAME.fullmatch(name):
                path = Path(folder, name.decode())
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        return _analyse(folder)


def as_message(data):
    figures = parse_oom(data.decode(errors="replace"))
    return bool(figures and oom_finding(figures, Advisor()))


def as_pickle(data):
    try:
        return load_plain(data)[1] is None
    except NotPlainError:
        return False


def as_size(data):
    try:
        assert parse_size(data.decode(errors="replace")) > 0
    except stormlog.StormlogError:
        return False
    return True


TARGETS = {
    "message": (as_message, seeds.messages),
    "size": (as_size, seeds.sizes),
    "pickle": (as_pickle, seeds.pickles),
    "log": (as_file, seeds.logs),
    "nvidia-smi": (as_file, seeds.nvidia_smi),
    "snapshot": (as_file, seeds.snapshots),
    "pprof": (as_file, seeds.profiles),
    "bundle": (as_file, seeds.bundles),
    "0.4-file": (as_file, seeds.files_of_0_4),
    "0.4-folder": (as_folder, seeds.folders_of_0_4),
    "recording": (as_folder, seeds.recordings),
}
