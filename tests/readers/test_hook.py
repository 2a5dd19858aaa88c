import gzip

import pytest

import stormlog
from stormlog.plugin import Draft, Reader, Series, hookimpl
from stormlog.testing import registered


def read_levels(source):
    draft = Draft(source, "levels")
    levels = source.open_text().read().split()[1:]
    draft.samples(Series("allocated_bytes", "npu:0"), range(len(levels)), list(map(int, levels)))
    return draft.finish()


class Plugin:
    def __init__(
        self, recognises=lambda source: source.head.startswith(b"LEVELS"), read=read_levels
    ):
        self.reader = Reader(name="levels", recognises=recognises, read=read)

    @hookimpl
    def stormlog_readers(self):
        return [self.reader]


def test_a_plugins_reader_is_asked_before_the_log_reader(read):
    with registered(Plugin()):
        report = read(gzip.compress(b"LEVELS 5 9 7"))
    assert (report.file.format, report.peak_bytes, report.duration_s) == ("levels", 9, 2)


def test_a_reader_may_take_a_folder(tmp_path):
    plugin = Plugin(lambda source: source.path.is_dir(), lambda source: Draft(source, "f").finish())
    with registered(plugin):
        assert stormlog.analyze(tmp_path).file.format == "f"


def test_a_reader_that_raises_is_named_and_the_others_go_on(read):
    with registered(Plugin(recognises=lambda source: 1 / 0), "broken"):
        assert read("MemoryError").status == "oom"
        with pytest.raises(stormlog.StormlogError, match="Plugin broken failed: ZeroDivision"):
            read(bytes(range(32)))
    with (
        registered(Plugin(), "broken"),
        pytest.raises(stormlog.StormlogError, match="broken failed"),
    ):
        read("LEVELS many")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (bytes(range(256)) * 4, "no other known kind"),
        (gzip.compress(bytes(range(256))), "no other known kind"),
        (b"\x1f\x8b\x08\0", "gzip data is cut short"),
        (b"\x1f\x8b not gzip at all", "gzip data is damaged"),
        ('{\n  "name": "config"\n}', "JSON of no known kind"),
        ("<!DOCTYPE html><html>", "HTML or XML"),
        ("import torch\n", "a script"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, cause):
    with pytest.raises(stormlog.StormlogError, match=cause):
        read(content)


def test_an_export_never_replaces_its_input(tmp_path):
    (tmp_path / "log").write_text("MemoryError")
    with pytest.raises(stormlog.StormlogError, match="being read"):
        stormlog.export(tmp_path / "log", tmp_path / "log", to="csv")
    assert (tmp_path / "log").read_text() == "MemoryError"
