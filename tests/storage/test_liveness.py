"""Whether a writer is alive, to report it and to delete its files."""

import os
import sys
import time

import attrs
import pytest

import stormlog
from stormlog._model.format import Manifest
from stormlog._process.host.identity import birth_of, boot_id, host_name
from stormlog._storage.liveness import may_be_writing
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.write.writer import Writer

# No live process has an id as high as this.
ENDED_PID = 2**23
BIRTH = birth_of(os.getpid())
with_births = pytest.mark.skipif(sys.platform != "linux" or not BIRTH, reason="no births here")


@pytest.mark.parametrize(
    ("changes", "silent_s", "is_running", "is_spared"),
    [
        pytest.param({}, 0, True, True, id="this process"),
        pytest.param({"birth": BIRTH}, 10**6, True, True, marks=with_births, id="paused"),
        pytest.param({"pid": ENDED_PID}, 60, False, False, id="killed"),
        pytest.param({"birth": None}, 10**8, False, False, id="id reused"),
        pytest.param({"birth": 2**60}, 60, False, False, id="id reused, by its birth"),
        pytest.param(
            {"pid": ENDED_PID, "birth": BIRTH}, 60, False, True, marks=with_births, id="container"
        ),
        pytest.param({"host": "far"}, 60, False, True, id="silent elsewhere"),
        pytest.param({"host": "far"}, 3600, False, False, id="gone elsewhere"),
        pytest.param({"host": "far", "interval_s": 7200}, 3600, True, True, id="long interval"),
    ],
)
def test_deleting_takes_more_certainty_than_reporting(
    tmp_path, changes, silent_s, is_running, is_spared
):
    written_s = time.time() - silent_s
    here = Manifest(
        run_id=claim(tmp_path, "job").run_id,
        writer="block",
        host=host_name(),
        boot_id=boot_id(),
        pid=os.getpid(),
        interval_s=0.1,
        started_unix_s=written_s,
        started_monotonic_s=0.0,
    )
    Writer(tmp_path, manifest := attrs.evolve(here, **changes)).flush(0)
    assert (stormlog.analyze(tmp_path).status == "running") == is_running
    assert may_be_writing(manifest, written_s) == is_spared
