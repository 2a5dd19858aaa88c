import json
import pickle
import socket
import zipfile

import pytest

import stormlog
from stormlog._readers.bundles.anonymous import Anonymiser
from support import cli, run_job

# Asking each framework for its devices takes seconds, and `doctor` has tests of its own.
NO_FRAMEWORKS = {"STORMLOG_DISABLE": "torch jax tensorflow"}
JOB = """
    import os
    import stormlog

    with stormlog.phase("load"):
        data = bytearray(2**25)
    password = "hunter2hunter2"; raise MemoryError(f"{os.environ['MY_TOKEN']} at {__file__}")
"""


def diagnose(folder, *arguments, env=None):
    result = cli("diagnose", *arguments, "-o", "b.zip", cwd=folder, env=NO_FRAMEWORKS | (env or {}))
    assert result.returncode == 0, result.stderr
    return folder / "b.zip"


def contents(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("disk") / "marguerite"
    home.mkdir()
    env = {"HOME": str(home), "USER": "marguerite", "MY_TOKEN": "s3cr3t-value", "OTHER": "private!"}
    run = run_job(home, JOB, env=env, exit_code=1)
    frames = [{"filename": "/home/barnaby/train.py", "line": 1, "name": "f"}]
    blocks = [{"size": 512, "state": "active_allocated", "frames": frames}]
    writer = next(run.folder.glob("recorder-*"))
    (writer / "allocator-snapshot.pickle").write_bytes(
        pickle.dumps({"segments": [{"total_size": 512, "blocks": blocks}]})
    )
    (writer / "notes.txt").write_text("marguerite")
    return run, diagnose(home, run.folder, env=env | {"PYTORCH_ALLOC_CONF": "backend:native"})


def test_a_bundle_holds_nothing_personal(made):
    run, bundle = made
    everything = b"".join(name.encode() + content for name, content in contents(bundle).items())
    personal = ("marguerite", "barnaby", str(run.script.parent), "s3cr3t", "hunter2", "private!")
    assert [word for word in personal if word.encode() in everything] == []
    assert f'"{socket.gethostname()}"'.encode() not in everything
    assert b"~/job.py" in everything


def test_a_bundle_gives_the_recordings_own_report(made, tmp_path):
    run, bundle = made
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(tmp_path)
    for path in (bundle, tmp_path):
        report = json.loads(json.dumps(stormlog.analyze(path).to_dict()))
        for key in ("status", "exit_code", "peak_bytes", "phases", "duration_s", "notes", "file"):
            assert report[key] == run.report[key]
        unnamed = [[use | {"host": None} for use in r["devices"]] for r in (report, run.report)]
        assert unnamed[0] == unnamed[1]
        oom = report["findings"][0]
        assert (oom["cause"], oom["location"]["line"]) == (
            "host_memory",
            run.line_of("MemoryError"),
        )
    (snapshot,) = tmp_path.glob("*/*.pickle")
    assert stormlog.analyze(snapshot).findings[0].location.file == "~/train.py"
    machine = json.loads((tmp_path / "stormlog-machine.json").read_text())
    assert machine["settings"]["PYTORCH_ALLOC_CONF"] == "backend:native"
    assert machine["examined"][0]["devices"][0]["name"] == "host"


def test_a_cut_bundle_is_partial(made, read):
    data = made[1].read_bytes()
    report = read(data[: data.index(b"samples-000003")])
    assert report.status == "oom"
    assert "This result is partial: the bundle is cut short." in report.notes
    with pytest.raises(stormlog.StormlogError, match="cut short, before its recording"):
        read(data[:200])


def test_a_logs_bundle_has_its_verdict_and_not_its_text(tmp_path):
    log = 'my diary\n  File "/Users/ann/t.py", line 4, in f\n    g()\nMemoryError\n'
    (tmp_path / "log").write_text(log)
    bundle = diagnose(tmp_path, "log")
    (finding,) = stormlog.analyze(bundle).findings
    assert (finding.cause, finding.location.file) == ("host_memory", "~/t.py")
    assert b"diary" not in b"".join(contents(bundle).values())


def test_with_no_path_a_bundle_describes_the_machine_and_replaces_no_file(tmp_path):
    bundle = diagnose(tmp_path)
    assert "a machine with python 3." in stormlog.analyze(bundle).notes[0]
    again = cli("diagnose", "-o", bundle, cwd=tmp_path, env=NO_FRAMEWORKS)
    assert (again.returncode, "already exists" in again.stderr) == (2, True)
    assert list(contents(bundle)) == ["stormlog-machine.json"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/mnt/nfs/home/ann/x.py /scratch/ann/data", "~/x.py /scratch/USER/data"),
        ("C:\\Users\\Ann Lee\\x.py", "~\\x.py"),
        ("/tmp/torchinductor_ann/x.py, planned", "/tmp/torchinductor_USER/x.py, planned"),
        ("login(token='abc'), max(x, key=len)", "login(token='<hidden>'), max(x, key=len)"),
        ('{"api_key": "abc"}', '{"api_key": "<hidden>"}'),
        ("Authorization: Bearer abc123def", "Authorization: Bearer <hidden>"),
        ("bad hf_" + "a" * 30, "bad <hidden>"),
        ("mail ann@example.org about q@k.T", "mail <hidden> about q@k.T"),
        ("https://me:pw@example.org/a on gpu7", "https://<hidden>@example.org/a on host-1"),
        ("f(accessToken='abc', monkey='abc')", "f(accessToken='<hidden>', monkey='abc')"),
        ("--rdzv-endpoint head.acme.com:29500 on head", "--rdzv-endpoint host-2:29500 on host-2"),
        ("peer [8.1.2.3]:5000, 10.0.0.7, 10 GB", "peer [host-3]:5000, host-2, 10 GB"),
        ("fe80::1ff:fe23:4567 [n.acme.com]:29500", "host-2 [host-3]:29500"),
        ("tcp://127.0.0.1:1 cuDNN 9.1.0.70 x[2048:4096:2] f(master_addr=args.a)", None),
    ],
)
def test_what_is_personal_is_told_from_what_is_not(text, expected):
    assert Anonymiser(text, ["gpu7.example.org"])(text) == (expected or text)


def test_hosts_are_hidden_in_a_roster_however_short_their_names():
    def roster(one, other):
        return {"hosts": [one, other], "clocks_ahead_s": {other: 3.0}, "why": f"on {one}, at 7 s"}

    assert Anonymiser([], ["n1", "n2"])(roster("n1", "n2")) == roster("host-1", "host-2")


def test_a_user_named_like_a_word_of_the_format_does_not_break_it():
    event = {"kind": "device", "device": "host", "file": "/home/host/device"}
    assert Anonymiser(event, [])(event) == event | {"file": "~/device"}
