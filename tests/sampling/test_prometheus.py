"""Metrics as a real Prometheus and promtool see them, all on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import attrs
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import stormlog
from stormlog._sampling.prometheus.destinations import outputs
from support import MIB, ROOT, STORMLOG, cli, free_port, wait_until, write_job

RULES = ROOT / "examples/prometheus/stormlog.rules.yml"
AWKWARD = 'a"b\\c}{\x1b[31m é'
JOB = """
    import os, sys, time
    import stormlog
    from stormlog._capture.recorder import active
    from stormlog.plugin import Collector, Series
    from stormlog.testing import FakeDevice

    class Many(Collector):
        def sample(self):
            return {Series(f"{n} {sys.argv[1]}\\n"): n for n in range(250)}

    device = FakeDevice("gpu:0", capacity_bytes=1000 * 2**20)
    active[0].sampler.add("fake", device.stormlog_collectors()[0])
    device.allocate(10 * 2**20)
    for _ in range(3):
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
    active[0].sampler.add("many", Many())
    device.allocate(290 * 2**20)
    stormlog.step()
    sys.stdin.read()
    sys.exit(3)
"""


def tool(name):
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(name, path=places) or pytest.skip(
        f"{name} is not installed: scripts/test fetches it only where apt-get can"
    )


def fetch(port, path):
    with (
        suppress(OSError),
        build_opener(ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{path}", timeout=30
        ) as response,
    ):
        return response.read().decode()
    return ""


def samples(text):
    return [s for family in text_string_to_metric_families(text) for s in family.samples]


def values(text, name, **labels):
    return [s.value for s in samples(text) if s.name == name and labels.items() <= s.labels.items()]


@attrs.frozen
class Live:
    process: subprocess.Popen
    port: int
    textfiles: Path
    scraped: str


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("live"), free_port()
    write_job(folder, JOB)
    (textfiles := folder / "textfiles").mkdir()
    command = [STORMLOG, "run", "-o", "run", "--prometheus", str(port), "job.py", AWKWARD]
    env = {**os.environ, "RANK": "2", "STORMLOG_PROMETHEUS_TEXTFILE": str(textfiles)}

    def complete():
        text = fetch(port, "/metrics")
        allocated = values(text, "stormlog_process_allocated_bytes")
        counted = values(text, "stormlog_process_steps_total")
        return sum(allocated) == 330 * MIB and counted and "plugin_value" in text and text

    with subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.PIPE) as process:
        yield Live(process, port, textfiles, wait_until(complete))
    assert (process.returncode, list(textfiles.iterdir())) == (3, [])


def test_the_endpoint_is_on_loopback_and_has_the_figures_from_inside_the_job(live):
    connections = psutil.Process(live.process.pid).net_connections()
    assert [c.laddr for c in connections if c.status == "LISTEN"] == [("127.0.0.1", live.port)]
    text, main = live.scraped, {"rank": "2", "role": "main", "recording": "run"}
    assert values(text, "stormlog_process_allocated_bytes", device="gpu:0", **main) == [300 * MIB]
    assert values(text, "stormlog_process_steps_total", **main) == [1]
    assert values(text, "stormlog_headroom_bytes", limit="allocator") == [700 * MIB]
    assert values(text, "stormlog_headroom_bytes", limit="memory", device="host")[0] > 0
    assert values(text, "stormlog_collector_up", plugin="host") == [1]


def test_workers_are_one_series_and_labels_are_bounded(live):
    assert values(live.scraped, "stormlog_processes", role="child") == [3]
    assert values(live.scraped, "stormlog_process_allocated_bytes", role="child") == [30 * MIB]
    assert len(values(live.scraped, "stormlog_process_rss_bytes")) == 2
    assert len(values(live.scraped, "stormlog_plugin_value")) == 200
    assert values(live.scraped, "stormlog_plugin_series_omitted") == [50]


def test_promtool_finds_no_fault_in_the_endpoint_or_the_textfile(live):
    (textfile,) = wait_until(lambda: list(live.textfiles.glob("*.prom")))
    for text in (live.scraped, textfile.read_text()):
        check = [tool("promtool"), "check", "metrics"]
        result = subprocess.run(check, input=text, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        assert values(text, "stormlog_job_running") == [1]


def test_a_real_prometheus_scrapes_it_and_loads_the_rule(live, tmp_path):
    job = {"job_name": "stormlog", "static_configs": [{"targets": [f"127.0.0.1:{live.port}"]}]}
    settings = {"global": {"scrape_interval": "1s"}, "rule_files": [str(RULES)]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings | {"scrape_configs": [job]}))
    port = free_port()
    command = [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(expression):
        answer = fetch(port, f"/api/v1/query?{urlencode({'query': expression})}")
        return answer and json.loads(answer)["data"]["result"]

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            (total,) = wait_until(lambda: query("sum(stormlog_process_allocated_bytes)"), 120)
            (named,) = query("stormlog_plugin_value == 7")
            rules = fetch(port, "/api/v1/rules")
        finally:
            server.kill()
    assert float(total["value"][1]) == 330 * MIB
    assert named["metric"]["series"] == '7 a"b\\c}{\\x1b[31m é\\n'
    assert "StormlogFullWithin30Minutes" in rules


def test_the_alert_fires_for_a_leak_that_is_about_to_fill_and_for_nothing_else(tmp_path):
    """Each series has a reading a minute. The leak fills the device at minute 80."""
    room = {
        "leak": [8000 - 100 * minute - 300 * (minute % 2) for minute in range(70)],
        "slow": [8000 - 10 * minute for minute in range(70)],
        "step": [8000 if minute < 48 else 500 - minute for minute in range(70)],
        "sawtooth": [8000 - 1900 * (minute % 5) for minute in range(70)],
        "ended": [8000 - 150 * minute for minute in range(45)] + ["stale"],
    }
    series = [
        {"series": f'stormlog_headroom_bytes{{device="{name}"}}', "values": " ".join(map(str, v))}
        for name, v in room.items()
    ]
    firing = {15: [], 35: ["ended"], 46: [], **{minute: ["leak"] for minute in range(52, 70)}}
    checks = [
        {
            "expr": 'count by (device) (ALERTS{alertname="StormlogFullWithin30Minutes",'
            ' alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{device="{name}"}}', "value": 1} for name in names],
        }
        for minute, names in firing.items()
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    command = [tool("promtool"), "test", "rules", "test.yml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_port_in_use_gets_a_warning_and_the_job_runs(tmp_path):
    write_job(
        tmp_path, "import os, time\nwhile not os.path.exists('a.prom'): time.sleep(0.05)\nexit(5)"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["--prometheus", taken.getsockname()[1], "--prometheus-textfile", "a.prom"]
        result = cli("run", *options, "job.py", cwd=tmp_path)
    assert result.returncode == 5
    assert result.stderr.count("cannot serve metrics on 127.0.0.1") == 1
    last = (tmp_path / "a.prom").read_text()
    assert values(last, "stormlog_job_exit_code") == [5]
    assert values(last, "stormlog_job_running") == [0]
    assert "headroom" not in last


def test_addresses_are_read_and_bad_ones_refused(monkeypatch):
    assert outputs("[::1]:9464", None).address == ("::1", 9464)
    assert outputs(":9464", None).address == ("127.0.0.1", 9464)
    for endpoint, textfile in (("70000", None), ("http://x", None), (None, "metrics.txt")):
        with pytest.raises(stormlog.StormlogError, match=endpoint or textfile):
            outputs(endpoint, textfile)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(stormlog.StormlogError, match="pip install prometheus_client"):
        outputs("9464", None)
