"""The Parquet export has the documented schema, and the documented queries answer rightly."""

import re
import sys
import time

import duckdb
import pyarrow.parquet
import pytest
from commands import cli_here

import stormlog
from stormlog._model.format import Manifest
from stormlog._model.records import Series
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.write.writer import Writer
from support import MIB, ROOT

PAGE = (ROOT / "docs/tasks/many-jobs.md").read_text()
LARGEST, OUTLIERS, SLOPES = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
STARTED_UNIX_S = int(time.time()) - 3600


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Five runs of eight ranks on two hosts. In run 3, rank 5 gains 1 MiB every ten seconds."""
    root = tmp_path_factory.mktemp("parquet")
    (root / "tables").mkdir()
    for run in range(5):
        folder = claim(root / f"run{run}", "")
        for rank in range(8):
            manifest = Manifest(
                run_id=folder.run_id,
                writer="block",
                host=f"node{rank // 4}",
                pid=100 + rank,
                rank=rank,
                command="train.py '\udcff",
                interval_s=10.0,
                started_unix_s=STARTED_UNIX_S,
                started_monotonic_s=0.0,
            )
            writer = Writer(folder.path, manifest)
            for step in range(61):
                level = (100 + run + step * ((run, rank) == (3, 5))) * MIB
                free = Series("free_bytes", scope="device")
                writer.add_samples(10 * step, "host", {Series("rss_bytes"): level, free: MIB})
            writer.flush(600)
        stormlog.export(folder.path, root / f"tables/run{run}.parquet", to="parquet")
    return root


def test_the_schema_is_the_documented_one(exported):
    documented = re.findall(r"^\| `(\w+)` \| ([^|]+) \|", PAGE, re.MULTILINE)
    schema = pyarrow.parquet.read_schema(exported / "tables/run0.parquet")
    assert [(field.name, str(field.type)) for field in schema] == documented


def test_the_command_writes_every_reading(exported):
    result = cli_here("export", "run3", "--to", "parquet", "-o", "one.parquet", cwd=exported)
    assert result.returncode == 0, result.stderr
    table = pyarrow.parquet.read_table(exported / "one.parquet")
    assert len(table) == sum(len(t.values) for t in stormlog.load(exported / "run3").timelines())
    rows = table.to_pylist()
    top = max(rows, key=lambda row: row["value"])
    assert (top["host"], top["pid"], top["rank"], top["time_s"]) == ("node1", 105, 5, 600)
    assert top["time"].timestamp() == STARTED_UNIX_S + 600
    assert {(row["pid"], row["role"]) for row in rows if row["series"] == "free_bytes"} == {
        (None, None)
    }


def test_the_documented_queries_find_the_run_and_the_rank(exported, monkeypatch):
    monkeypatch.chdir(exported)
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    assert database.sql(LARGEST).fetchall()[:2] == [("run3", 163), ("run4", 104)]
    assert database.sql(OUTLIERS).fetchall() == [("run3", 5, pytest.approx(163 / 103))]
    first, second, *_ = database.sql(SLOPES).fetchall()
    assert (first, second[2]) == (("run3", 5, pytest.approx(360)), 0)


def test_without_pyarrow_the_message_says_what_to_install(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(stormlog.StormlogError, match=r"pip install pyarrow"):
        stormlog.export(exported / "run0", exported / "none.parquet", to="parquet")
    assert not (exported / "none.parquet").exists()


def test_a_file_with_no_dates_is_not_dated_1970(tmp_path):
    (tmp_path / "log").write_text("memory.used\n700\n")
    stormlog.export(tmp_path / "log", tmp_path / "out", to="parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out")["time"].to_pylist() == [None]
