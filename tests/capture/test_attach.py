"""`stormlog attach`, on jobs that were started without us."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import cli_here

from stormlog._capture.attach import debugger, targets
from stormlog._capture.attach.attachment import Attachment
from stormlog._capture.attached import find_process
from support import STORMLOG, cli, wait_until, write_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="attaching needs Linux")

# CI puts one there. The variable names another.
PYTHON_314 = shutil.which(os.environ.get("PYTHON_314", f"{sys.prefix}/python3.14/bin/python")) or (
    sys.executable if sys.version_info >= (3, 14) else None
)
needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="it needs gdb")
needs_314 = pytest.mark.skipif(not PYTHON_314, reason="it needs Python 3.14")

SERVER = """
    import array, gc, http.client, http.server, os, sys, threading, time

    class Service:
        def __init__(self):
            self.seen = {}

        def handle(self, path):
            self.seen[path] = array.array("d", [1.0]) * 65536

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            service.handle(self.path)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    def ask():
        for number in range(1500):
            if os.path.exists("stop"):
                return
            client = http.client.HTTPConnection(*server.server_address)
            client.request("GET", f"/{number}")
            assert client.getresponse().status == 204
            client.close()
            time.sleep(0.04)

    def state():
        settings = gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), sys.gettrace()
        descriptors = len(os.listdir("/dev/fd"))
        return settings, list(sys.path), dict(os.environ), set(globals()), descriptors

    def state_with_no_request():
        asker.join()
        server.shutdown()
        return state()

    service, before, asker = Service(), None, threading.Thread(target=ask, daemon=True)
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    before = state()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    asker.start()
    print("ready", flush=True)
    while not os.path.exists("stop"):
        time.sleep(0.05)
    print("unchanged:", state_with_no_request() == before)
    sys.exit(7)
"""
# It has not imported `threading`, and holds 32 MiB.
IDLE = """
    import ctypes, os, signal, socket, sys, time
    kept = bytearray(b"x") * 2**25
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(report()))

    def report():
        import threading

        print(threading.current_thread() is threading.main_thread(), "stormlog" in sys.modules)
        return 5

    print("ready", flush=True)
    {}
    print("woke", flush=True)
"""
# Its main thread ends, and another goes on until there is input.
ORPHAN = """
    import select, sys, threading

    def work():
        threading.main_thread().join()
        print("ready", flush=True)
        while not select.select([sys.stdin], [], [], 0.01)[0]:
            pass

    threading.Thread(target=work).start()
"""


@pytest.fixture
def job(start, tmp_path):
    def job(source, *command, **options):
        process = start(*(command or [sys.executable]), write_job(tmp_path, source), **options)
        assert process.stdout.readline() == "ready\n"
        return process

    return job


@pytest.fixture(autouse=True)
def may_trace(start):
    """Yama lets a test trace its children, but not one of them another."""
    sleeper = start("sleep", 60)
    if subprocess.run(["sh", "-c", f": </proc/{sleeper.pid}/mem"], check=False).returncode:
        pytest.skip("the system forbids attaching")


@pytest.fixture
def attach_here(tmp_path):
    usual = signal.getsignal(signal.SIGTERM)
    yield lambda *words, **options: cli_here("attach", "-o", "run", *words, cwd=tmp_path, **options)
    signal.signal(signal.SIGTERM, usual)


def ending(process):
    process.send_signal(signal.SIGUSR1)
    return (*process.communicate(), process.returncode)


def threads_of(process):
    return psutil.Process(process.pid).num_threads()


@pytest.mark.parametrize(
    "python",
    [pytest.param(sys.executable, marks=needs_gdb), pytest.param(PYTHON_314, marks=needs_314)],
    ids=["ours", "3.14"],
)
def test_it_names_a_servers_leak_and_leaves_it_as_it_was(job, tmp_path, python):
    # Without the site's packages, the job has neither Stormlog nor what that needs.
    server = job(SERVER, python, "-S")
    no_gdb = {"PATH": ""} if python == PYTHON_314 else {}
    attached = cli("attach", "-o", "run", server.pid, cwd=tmp_path, env=no_gdb)
    assert attached.returncode == 0, attached.stderr
    assert "held by    service.seen" in attached.stdout
    now = attached.stdout.partition(f"What fills process {server.pid} now")[2]
    assert "service.seen" in now.partition("Stormlog:")[0]

    report = json.loads(cli_here("analyze", "run", "--format", "json", cwd=tmp_path).stdout)
    assert (report["status"], report["exit_code"]) == ("incomplete", None)
    [leak] = [finding for finding in report["findings"] if finding["kind"] == "leak"]
    assert (leak["holder"], leak["process"]["pid"]) == ("service.seen", server.pid)
    assert leak["location"]["source"].startswith("self.seen[path] =")

    wait_until(lambda: threads_of(server) == 3)
    (tmp_path / "stop").touch()
    assert (*server.communicate(), server.returncode) == ("unchanged: True\n", "", 7)


@needs_gdb
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="elsewhere a wait is not interrupted")
def test_an_idle_job_under_a_shell_is_counted_and_goes_on_waiting(job, attach_here):
    source = IDLE.format("socket.create_server(('127.0.0.1', 0)).accept()")
    shell = job(source, "sh", "-c", '"$0" -S "$1"; exit $?', sys.executable)
    [python] = psutil.Process(shell.pid).children()
    before_mib = python.memory_info().rss / 2**20
    attached = attach_here("--duration", 0.1, shell.pid)
    assert f"What fills process {python.pid} now" in attached.stdout
    assert "32.0 MiB  kept" in attached.stdout
    [own_mib] = re.findall(r"([\d.]+) MiB +objects +held by Stormlog", attached.stdout)
    assert 0.2 < float(own_mib) / (python.memory_info().rss / 2**20 - before_mib) < 1.5
    assert "MiB that Stormlog added" in attached.stdout
    assert (attached.stdout.count("unexplained"), attached.stdout.count("garbage")) == (1, 0)
    python.send_signal(signal.SIGUSR1)
    assert (*shell.communicate(), shell.returncode) == ("True True\n", "", 5)


@needs_gdb
def test_the_recorder_leaves_a_busy_job_when_the_command_is_killed(job, start):
    busy = job(IDLE.format("while True: kept[0] = len(str(time.time()))"))
    command = start(STORMLOG, "attach", "-o", "run", "--duration", 50, busy.pid)
    assert command.stderr.readline().startswith(f"Stormlog: attached to process {busy.pid}.")
    assert threads_of(busy) > 1
    [private] = {path.parent for path in Path("/tmp").glob(f"stormlog-attach-*/{busy.pid}.wanted")}
    assert private.stat().st_mode & 0o077 == 0
    assert not psutil.Process(busy.pid).net_connections("all")
    command.kill()
    wait_until(lambda: threads_of(busy) == 1)
    shutil.rmtree(private)
    assert ending(busy) == ("True True\n", "", 5)


@needs_gdb
@pytest.mark.parametrize(
    "python", [sys.executable, pytest.param(PYTHON_314, marks=needs_314)], ids=["ours", "3.14"]
)
def test_a_native_call_is_not_interrupted_and_nothing_runs_after_it(
    job, tmp_path, monkeypatch, python
):
    monkeypatch.setattr("stormlog._capture.attach.attachment._MAIN_THREAD_S", 0.1)
    monkeypatch.setattr("stormlog._capture.attach.attachment._SAFE_POINT_S", 1.0)
    call = "print(ctypes.CDLL(None).read(0, ctypes.create_string_buffer(1), 1)); exit(report())"
    blocked = job(IDLE.format(call), python)
    process = psutil.Process(blocked.pid)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    with Attachment({"folder": str(tmp_path)}, 60) as attachment:
        refusals = attachment.enter(targets.targets_among([process]))
    assert "no safe point" in refusals[blocked.pid].cause
    assert (*blocked.communicate("x"), blocked.returncode) == ("1\nTrue False\n", "", 5)


@needs_gdb
def test_a_fork_inherits_no_recorder(job, start):
    forks = """
        import os, sys, time
        print("ready", flush=True)
        while not os.path.exists("fork"):
            time.sleep(0.02)
        if not os.fork():
            os._exit(len(os.listdir("/proc/self/task")))
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) + 10)
    """
    parent = job(forks)
    command = start(STORMLOG, "attach", "-o", "run", parent.pid)
    assert "attached to" in command.stderr.readline()
    Path(psutil.Process(parent.pid).cwd(), "fork").touch()
    # The job's end is also that of the command.
    assert (command.wait(), *parent.communicate(), parent.returncode) == (0, "", "", 11)
    assert "with exit code 11" in command.stdout.read()


@needs_314
def test_a_job_may_fork_while_we_enter_and_then_replace_its_program(job, start, tmp_path):
    forks = """
        import os, time
        print("ready", flush=True)
        while not os.path.exists("exec"):
            os.waitpid(os.fork() or os._exit(0), 0)
            time.sleep(0.02)
        os.execv("/bin/sh", ["sh", "-c", "echo replaced; read line"])
    """
    parent = job(forks, PYTHON_314)
    no_gdb = os.environ | {"PATH": ""}
    command = start(STORMLOG, "attach", "-o", "run", "--duration", 600, parent.pid, env=no_gdb)
    assert "attached to" in command.stderr.readline()
    wait_until(lambda: list(tmp_path.glob("run/recorder-*/events-*")))
    (tmp_path / "exec").touch()
    assert parent.stdout.readline() == "replaced\n"
    command.send_signal(signal.SIGINT)
    summary, said = command.communicate()
    assert "the recording ends after" in summary
    assert "another program was started in its place" in summary
    assert said == f"Stormlog: left process {parent.pid}, which goes on running.\n"
    # This is where Python would warn of a fork with threads.
    assert (*parent.communicate("\n"), parent.returncode) == ("", "", 0)


@needs_gdb
@needs_314
def test_gdb_gets_in_where_the_main_thread_has_ended(job, attach_here):
    orphan = job(ORPHAN, PYTHON_314)
    attached = attach_here("--duration", 0.1, orphan.pid)
    assert f"What fills process {orphan.pid} now" in attached.stdout
    assert (*orphan.communicate(), orphan.returncode) == ("", "", 0)


@needs_gdb
def test_a_threads_id_stands_for_its_process_and_gdb_needs_every_thread(job, tmp_path, monkeypatch):
    orphan = job(ORPHAN)
    [thread] = {each.id for each in psutil.Process(orphan.pid).threads()} - {orphan.pid}
    assert find_process(thread).pid == orphan.pid

    # Given a thread, gdb traces no other.
    monkeypatch.setattr(debugger, "_ATTEMPTS", 1)
    [target] = targets.targets_among([psutil.Process(thread)])
    with pytest.raises(targets.Refusal, match="could not stop all of its threads"):
        debugger.start_thread(target, "", tmp_path, 60, lambda: False)
    assert (*orphan.communicate(), orphan.returncode) == ("", "", 0)


@pytest.mark.parametrize("has_ended", [True, False], ids=["the job ends", "Ctrl+C"])
def test_an_entry_that_is_cut_short_says_nothing_untrue(
    job, attach_here, capfd, monkeypatch, has_ended
):
    process = job(IDLE.format("sys.stdin.read()"))

    def enter(*arguments):
        if not has_ended:
            raise KeyboardInterrupt
        process.communicate()
        return {}

    monkeypatch.setattr(Attachment, "enter", enter)
    attached = attach_here(process.pid)
    said = attached.stdout + capfd.readouterr().err
    assert attached.returncode == 0
    assert ("ended while Stormlog was attaching" in said) == has_ended
    assert ("running" in said) != has_ended


@pytest.mark.parametrize(
    ("command", "environment", "cause"),
    [
        ([sys.executable], {"PYTHON_DISABLE_REMOTE_DEBUG": "1"}, "PYTHON_DISABLE_REMOTE_DEBUG"),
        ([sys.executable], {}, "needs gdb"),
        pytest.param([PYTHON_314, "-X", "disable-remote-debug"], {}, "refused", marks=needs_314),
        (["sh", "-c", "echo ready; read line"], {}, "neither it nor any of its children"),
    ],
)
def test_a_refusal_gives_its_cause_and_a_look_from_outside(
    job, attach_here, tmp_path, capfd, monkeypatch, command, environment, cause
):
    monkeypatch.setattr("stormlog._capture.attach.attachment._SAFE_POINT_S", 0.1)
    process = job(IDLE.format("sys.stdin.read()"), *command, env=os.environ | environment)
    assert attach_here("--duration", 0.3, process.pid, env={"PATH": ""}).returncode == 0
    said = capfd.readouterr().err
    assert cause in said.partition(f"cannot attach to process {process.pid}: ")[2].split("\n")[0]
    assert "from outside instead" in said
    report = json.loads(cli_here("analyze", "run", "--format", "json", cwd=tmp_path).stdout)
    assert report["peak_bytes"] > 0
    assert any(cause in note for note in report["notes"])
    assert process.poll() is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")
@pytest.mark.parametrize("ids", [(65534, 65534, 65534), (0, 65534, 0), (0, 0, 65534)])
def test_not_even_root_attaches_to_another_users_process(job, attach_here, tmp_path, ids):
    other = job(f"import os; os.setresuid{ids}; print('ready', flush=True); input()")
    refused = attach_here(other.pid)
    assert (refused.returncode, "is another user's" in refused.stderr) == (2, True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("words", [["--duration", "0"], ["--duration", "nan"], ["--interval", "0"]])
def test_bad_input_is_an_error(attach_here, start, words):
    refused = attach_here(*words, start("sleep", 60).pid)
    assert (refused.returncode, " must be " in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("scope", "is_privileged", "words"),
    [
        (1, False, "sysctl kernel.yama.ptrace_scope=0"),
        (3, True, "until the machine restarts"),
        (0, False, "CAP_SYS_PTRACE"),
        (1, True, "a security policy"),
    ],
)
def test_each_way_of_forbidding_it_has_its_own_words(scope, is_privileged, words):
    assert words in str(targets.forbidden_by(scope, may_trace=is_privileged))


def test_gdb_is_not_let_near_a_replaced_library(job, tmp_path):
    library = tmp_path / "libpython3.11.so"
    library.write_bytes(b"x" * 4096)
    mapping = f"import mmap; m = mmap.mmap(os.open('{library}', os.O_RDWR), 0)"
    process = job(f"import os; {mapping}; print('ready', flush=True); input()")
    library.unlink()
    with pytest.raises(targets.Refusal, match="was replaced while it ran"):
        debugger._check_traceable(process.pid)
