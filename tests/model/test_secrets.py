"""Only what is known to be harmless is stored. Any other text of the job's may be a secret."""

import json
import os
import sys
import zipfile

import pytest
from fuzz import seeds

import stormlog
from stormlog._analysis.oom_text.message import parse_oom
from stormlog._census.layouts import attribute, item
from stormlog._model.error_text import harmless_description
from stormlog._model.redaction import values
from stormlog._model.redaction.commands import command_line
from stormlog._model.redaction.text import message, quoted
from stormlog._storage.write.secrets import hide_secrets
from stormlog.plugin import CallHistory
from support import cli, write_job

SECRETS = [
    *("hunter2", "swordfish", "9f86d081884c7d65", "a1b2c3d4", "sk_live_abc", "deadbeef"),
    *("AKIAIOSFODNN7EXAMPLE", "48213377", "wJalr/K7MDENG+bPx", "eyJhbGc.eyJzdWI.SflKxw"),
    *("my-secret-value", "not/a/real/key", "c2VjcmV0cw==", "Tr0ub4dor&3", "grüße-aus-köln"),
]
ARGUMENTS = [
    *(["{}"], ["--wandbkey", "{}"], ["--wandbkey={}"], ["-p{}"], ["-m", "{}"], ["db.user={}"]),
    *(["--header", "X-Api-Key: {}"], ["--db", "postgres://me:a/{}@db/x"], ["--tags", "1,{}"]),
    *(["--extra", '{{"secret": "{}"}}'], ["--url", "https://x.org/{}/a.py"], ["--", "{}"]),
    *(["--user", "{}=x"], ["--wrap", "fit --key {} --config a.yaml"], ["--pre=login {} a.sh"]),
]
PROGRAMS = [
    ["python", "-c", "login('{}')"],
    ["sh", "-c", "A={0} B='x {0}' train --user \"{0}\" && echo {0} | login; python -c 'f({0})'"],
    ["env", "A={}", "python", "train.py"],
    ["torchrun", "--rdzv-id", "{}", "train.py"],
    ["worker: me {} idle"],
]
MESSAGES = [
    *("{}", "login failed for {}.", "invalid literal for int() with base 10: '{}'"),
    *("cannot connect: Server=db;User Id=me;Password={};", "no route to mysql://me:a/{}@db/x"),
    *('{{"value": "{}"}}', "job {} failed: CUDA out of memory. Tried to allocate 2.00 GiB"),
]
LINES = [
    *('login("{}")', "kept.append(fetch(url, b'{}'))", 'x = f"{{y}} {}"', "grow()  # was {}"),
    *('connect("""{}', 'send(headers={{"X": "{}"}})', 'names = ["{}"]', 'if x == "{}":'),
]


def built(text):
    """An equal string that is no literal, as one that a job has read."""
    return json.loads(json.dumps(text))


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_of_any_shape_is_hidden_in_any_place(secret):
    commands = [*(["python", "train.py", *words] for words in ARGUMENTS), *PROGRAMS]
    shown = [command_line([word.format(secret) for word in words]) for words in commands]
    shown += [message(text.format(secret)) for text in MESSAGES]
    shown += [quoted(line.format(secret)) for line in LINES]
    shown.append(item(built(secret)))
    history = CallHistory()
    for value in ("train", secret, (secret.encode(), 1), {secret: 1}):
        shown.append(str(history.compare("f", None, history.static("mode", value))))
    assert [text for text in shown if secret[1:-2] in text] == []


@pytest.mark.parametrize(
    "command",
    [
        "/opt/venv/bin/python -u train.py --batch-size 32 --lr=3e-4 --steps 2000000 --no-amp -j8",
        "python3.12 -m torch.distributed.run --nproc_per_node 8 -m pkg.main --max-tokens 131072",
        "python /opt/venv/bin/torchrun --nnodes 1:4 src/fit.py --config configs/a.yaml",
        "accelerate launch t.py --model resnet50 --precision bf16 --gpus 0,1 --device cuda:0",
        "./my-trainer model.depth=12 +optim.betas=[0.9,0.95] --shift -1 --use-auth --epochs 3",
        "pytest tests/test_a.py::test_b --load-in-4bit --useGPU --ZeRO --gpt2xl --conv3x3 --w2v2",
    ],
)
def test_programs_scripts_flags_and_numbers_stay(command):
    assert command_line(command.split()) == command


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["t.py", "--hf-token=abc def", "-n", "1"], "t.py --hf-token=<hidden> -n 1"),
        (["t.py", "--pin", "4821", "--password", "-x"], "t.py --pin <hidden> --password <hidden>"),
        (["sh", "-c", "KEY=abc fit --lr 1"], "sh -c KEY=<hidden> fit --lr 1"),
        (["sh", "-c", "cd /a && fit --user 'a b'"], "sh -c cd <hidden> && fit --user <hidden>"),
        (["/my env/python", "my job.py", "x y"], "/my env/python my job.py <hidden>"),
        (["python", "-c", "print(1)", "7"], "python -c <hidden> 7"),
    ],
)
def test_the_rest_of_a_command_stays_readable(arguments, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my job.py").touch()
    assert command_line(arguments) == shown


@pytest.mark.parametrize(
    "line",
    [
        'trainer.logs["heatmaps"].append(np.ones(1_048_577, "u1"))  # the leak',
        "cache.setdefault('crops', []).append({'roi': x[:, 1048576]})",
        'torch.save(state, f"ckpt/{step:05d}.pt")',
        'raise ValueError("the batch is empty")',
    ],
)
def test_code_stays_as_it_is_written(line):
    assert quoted(line) == line


@pytest.mark.parametrize(
    "failing",
    [
        lambda: 1 / 0,
        lambda: None.heatmaps,
        lambda: undefined_thing,  # noqa: F821
        lambda: [][3],
        lambda: json.loads("{"),
        lambda: os.read(-1, 1),
    ],
)
def test_ordinary_errors_stay_readable(failing):
    with pytest.raises(Exception, match=r".") as raised:
        failing()
    assert harmless_description(raised.value) == f"{raised.type.__name__}: {raised.value}"


@pytest.mark.parametrize(
    "text",
    [
        *seeds.MESSAGES,
        "CUDA error: unspecified launch failure",
        "CUDA error: uncorrectable ECC error encountered",
        "[Errno 122] Disk quota exceeded",
        "Unable to allocate 9.2 GiB for an array with shape (1234567891,) and data type float64",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1234567891 bytes.",
        "Out of memory allocating 25,600 bytes (allocated so far: 3,635,267 bytes).",
        "{{function_node __wrapped__Mul_device_/job:localhost/replica:0/task:0/device:GPU:1}}"
        " failed to allocate memory [Op:Mul]",
        "Bad StatusOr access: RESOURCE_EXHAUSTED: Attempting to allocate 4.00G. That was not",
    ],
)
def test_an_out_of_memory_message_keeps_its_figures(text, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["job.py", "--count", "1234567891", text])
    assert parse_oom(message(text)) == parse_oom(text)


def test_a_key_is_shown_if_the_program_spells_it_or_it_is_made_of_terms(monkeypatch):
    for key in ("heatmaps", "top5_hits", built("layer1.0.conv1"), built("train/loss"), 12):
        assert item(key) == f"[{key!r}]"
    assert {item(built("heatmaps")), item(48213377), item(b"abc")} == {"[*]"}
    # `setattr` and pathlib intern what they are given.
    monkeypatch.setenv("PLAIN", "swordfish")
    values.given()
    assert (item("swordfish"), attribute("swordfish")) == ("[*]", ".<hidden>")


def test_a_passphrase_of_common_words_is_hidden_if_the_job_was_given_it(monkeypatch):
    monkeypatch.setenv("PLAIN", "open the window")
    assert message("login failed for open the window") == "login failed for <hidden>"


def test_hidden_static_values_are_still_told_apart():
    history = CallHistory()
    calls = [history.static("mode", value) for value in ("train", "eval", "zig", "zag", "zig")]
    details = [history.compare("f", None, call)[1] for call in calls[:4]]
    assert details[1:] == [
        "mode: 'train' -> 'eval'",
        "mode: 'eval' -> str #1",
        "mode: str #1 -> str #2",
    ]
    assert calls[4] == calls[2]


def test_a_plugins_own_event_loses_credentials(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "swordfish")
    event = {"kind": "x", "where": "s3://me:a/b@host/p?sig=abc as swordfish"}
    assert hide_secrets(event)["where"] == "s3://<hidden>@host/p?<hidden> as <hidden>"


def test_no_secret_reaches_a_recording_or_anything_made_from_it(tmp_path):
    source = """
        import os, subprocess, sys, stormlog
        token, from_file = os.environ.pop("PLAIN"), open("key.txt").read()
        sessions = {token: [], from_file: []}
        child = [sys.executable, "-c", f"import time; key = '{token}'; time.sleep(0.6)", from_file]
        subprocess.run(child)
        with stormlog.phase(f"load {token}"):
            try:
                int(from_file)
            except ValueError as error:
                raise MemoryError(f"db://me:a/{token}@db", "s3cr3t_literal") from error
    """
    write_job(tmp_path, source)
    (tmp_path / "key.txt").write_text("s3cr3t_file")
    arguments = ["--wandbkey", "s3cr3t_flag", "--batch-size", "32"]
    options = ["-o", "out/recording", "--prometheus-textfile", "metrics.prom"]
    secrets = {"PLAIN": "s3cr3t_variable", "XLA_PLAIN": "s3cr3t_setting"}
    run = cli("run", *options, "job.py", *arguments, cwd=tmp_path, env=secrets)
    for kind in ("json", "html", "perfetto"):
        stormlog.export(tmp_path / "out/recording", tmp_path / "out" / kind, to=kind)
    # Each takes seconds to import, and JAX's answers stand for theirs.
    quick = {"STORMLOG_DISABLE": "torch tensorflow"}
    cli("diagnose", "out/recording", "-o", "bundle.zip", cwd=tmp_path, env=secrets | quick)
    zipfile.ZipFile(tmp_path / "bundle.zip").extractall(tmp_path / "out/bundle")

    files = [tmp_path / "metrics.prom", *filter(os.path.isfile, tmp_path.glob("out/**/*"))]
    summary = run.stderr[run.stderr.index("Stormlog") :]
    stored = summary + "".join(file.read_text(errors="replace") for file in files)
    assert "s3cr3t" not in stored
    assert "job.py --wandbkey <hidden> --batch-size 32" in stored
    assert "invalid literal for int() with base 10: '<hidden>'" in stored
    assert '"load <hidden>"' in stored


def test_what_is_quoted_from_a_log_is_judged_as_well(tmp_path):
    (tmp_path / "job.log").write_text(
        "Traceback (most recent call last):\n"
        '  File "/w/train.py", line 7, in <module>\n'
        '    fit(model, "hunter2")\n'
        "RuntimeError: run swordfish: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    )
    (finding,) = stormlog.analyze(tmp_path / "job.log").findings
    assert finding.location.source == 'fit(model, "<hidden>")'
    assert finding.evidence["error"].startswith("RuntimeError: run <hidden>: CUDA out of memory")
