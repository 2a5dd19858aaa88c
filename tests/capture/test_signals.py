"""Each signal reaches the job once, however it was sent."""

import os
import signal
import sys
import time
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

import pexpect
import psutil
import pytest

import stormlog
from support import STORMLOG, wait_until, write_job

# The wake-up descriptor gets a byte for each delivery, where Python's handlers would merge them.
ECHO = """
    import os, signal
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for name in "INT TERM HUP QUIT USR1 USR2 XCPU".split():
        signal.signal(signal.Signals["SIG" + name], lambda *_: None)
    print(os.getpid(), flush=True)
    while True:
        print("got", os.read(reader, 1)[0], flush=True)
"""
WAIT = """
    import os, time
    print(os.getpid(), flush=True)
    while True:
        time.sleep(0.05)
"""


class Job:
    def __init__(self, start, folder, source=ECHO, launcher=()):
        write_job(folder, source)
        self.watcher = start(*launcher, STORMLOG, "run", "-o", "recording", "job.py")
        self.pid = int(self.watcher.stdout.readline())
        wait_until(lambda: list(folder.glob("recording/watcher-*")))

    def next_signal(self):
        return int(self.watcher.stdout.readline().split()[1])

    def further_signals(self):
        """Whatever the watcher owes the job comes first: pending signals go by their numbers."""
        os.kill(self.watcher.pid, signal.SIGXCPU)
        return list(iter(self.next_signal, signal.SIGXCPU))

    def processes(self):
        watcher = psutil.Process(self.watcher.pid)
        return [watcher, *watcher.children()]


@pytest.fixture
def job(start, tmp_path):
    return Job(start, tmp_path)


def test_signals_to_the_group_or_the_watcher_alone_arrive_once(job):
    for number in (SIGINT, SIGTERM, SIGHUP, signal.SIGQUIT, SIGUSR1):
        for send in (os.killpg, os.kill):
            send(job.watcher.pid, number)
            assert job.next_signal() == number
            assert job.further_signals() == []


def test_a_burst_of_signals_to_the_group_is_not_repeated(job):
    # systemd sends SIGHUP right after SIGTERM.
    for number in (SIGTERM, SIGHUP, SIGINT):
        os.killpg(job.watcher.pid, number)
    assert {job.next_signal() for _ in range(3)} == {SIGTERM, SIGHUP, SIGINT}
    assert job.further_signals() == []


def test_a_signal_sent_twice_while_the_listener_waits_for_a_core_is_not_repeated(job):
    (listener,) = [process for process in job.processes() if process.cmdline()[0] == "/bin/sh"]
    listener.suspend()
    for _ in range(2):
        os.killpg(job.watcher.pid, SIGINT)
        assert job.next_signal() == SIGINT
        # The watcher takes the two apart, and the listener takes them as one.
        time.sleep(0.2)
    listener.resume()
    assert job.further_signals() == []


def test_signalling_processes_by_their_command_line_reaches_the_job_once(job):
    for pattern, number in (("job.py", SIGTERM), ("stormlog run", SIGHUP), ("python", SIGUSR1)):
        for process in [p for p in reversed(job.processes()) if pattern in " ".join(p.cmdline())]:
            process.send_signal(number)
        assert (job.next_signal(), job.further_signals()) == (number, []), pattern


def test_a_job_that_left_the_group_still_gets_the_groups_signals(start, tmp_path):
    job = Job(start, tmp_path, "\n    import os; os.setpgid(0, 0)" + ECHO)
    try:
        os.killpg(job.watcher.pid, SIGTERM)
        assert job.next_signal() == SIGTERM
        assert job.further_signals() == []
    finally:
        os.kill(job.pid, SIGKILL)


def test_ctrl_c_in_a_terminal_arrives_once(tmp_path):
    write_job(tmp_path, ECHO)
    with pexpect.spawn(STORMLOG, ["run", "job.py"], cwd=tmp_path, timeout=60) as terminal:
        terminal.expect(r"\d+\r\n")
        wait_until(lambda: list(tmp_path.glob("*/*/watcher-*")))
        try:
            for _ in range(3):
                terminal.sendintr()
                terminal.expect(r"got (\d+)\r\n")
                assert int(terminal.match[1]) == SIGINT
            terminal.kill(SIGUSR2)
            terminal.expect(r"got (\d+)\r\n")
            assert int(terminal.match[1]) == SIGUSR2
        finally:
            os.killpg(terminal.pid, SIGKILL)


@pytest.mark.parametrize(("number", "send"), [(SIGINT, os.killpg), (SIGTERM, os.kill)])
def test_an_unhandled_signal_ends_the_run_as_interrupted(start, tmp_path, number, send):
    job = Job(start, tmp_path, WAIT)
    send(job.watcher.pid, number)
    _, errors = job.watcher.communicate(timeout=60)
    assert job.watcher.returncode == 128 + number
    assert errors.count("\nKeyboardInterrupt\n") == (number == SIGINT)
    report = stormlog.analyze(tmp_path / "recording")
    assert (report.status, report.exit_code, report.findings) == ("interrupted", 128 + number, [])


def test_a_signal_that_nohup_ignores_stays_ignored(start, tmp_path):
    job = Job(start, tmp_path, WAIT, launcher=["nohup"])
    os.killpg(job.watcher.pid, SIGHUP)
    os.kill(job.watcher.pid, SIGTERM)
    assert job.watcher.wait(60) == 128 + SIGTERM


def test_a_job_that_handles_what_its_launcher_ignored_gets_it_once(start, tmp_path):
    # As after `nohup stormlog run job.py &` in a script.
    job = Job(start, tmp_path, launcher=["sh", "-c", "trap '' HUP INT QUIT; exec \"$@\"", "sh"])
    for number in (SIGHUP, SIGINT, signal.SIGQUIT):
        for send in (os.killpg, os.kill):
            send(job.watcher.pid, number)
            assert job.next_signal() == number
            assert job.further_signals() == []


def test_a_job_that_left_the_group_under_nohup_is_spared_its_hang_up(start, tmp_path):
    job = Job(start, tmp_path, "\n    import os; os.setsid()" + ECHO, launcher=["nohup"])
    try:
        os.killpg(job.watcher.pid, SIGHUP)
        assert job.further_signals() == []
    finally:
        os.kill(job.pid, SIGKILL)


def test_hang_ups_under_nohup_change_neither_the_exit_code_nor_the_status(start, tmp_path):
    source = "import os; print(os.getpid(), flush=True); input(); exit(3)"
    job = Job(start, tmp_path, source, launcher=["nohup"])
    job.watcher.send_signal(SIGHUP)
    print(file=job.watcher.stdin, flush=True)
    # From the summary on, and so while Python exits.
    job.watcher.stderr.readline()
    while job.watcher.poll() is None:
        job.watcher.send_signal(SIGHUP)
        time.sleep(0.001)
    assert job.watcher.returncode == 3
    assert stormlog.analyze(tmp_path / "recording").status == "failed"


def test_a_signal_that_lands_on_another_of_the_watchers_threads_arrives(start, install, tmp_path):
    source = """
        import pathlib, signal, threading

        def idle():
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            pathlib.Path("thread").write_text(str(threading.get_native_id()))
            time.sleep(600)

        if "_STORMLOG_RUN" not in os.environ:
            threading.Thread(target=idle, daemon=True).start()
    """
    install("threaded", source)
    job = Job(start, tmp_path)
    for number in (SIGTERM, SIGINT):
        # For the main thread to fall asleep.
        time.sleep(1)
        # It goes to the process, and the kernel prefers the thread that was named.
        os.kill(int((tmp_path / "thread").read_text()), number)
        assert job.next_signal() == number
    assert job.further_signals() == []


def test_the_jobs_end_is_seen_though_the_launcher_blocked_sigchld(start, tmp_path):
    launcher = "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])"
    launcher += "; os.execv(sys.argv[1], sys.argv[1:])"
    job = Job(start, tmp_path, WAIT, launcher=[sys.executable, "-c", launcher])
    os.kill(job.pid, SIGKILL)
    assert job.watcher.wait(60) == 128 + SIGKILL


def test_the_job_outlives_a_killed_watcher_and_nothing_else_does(job):
    others = [p for p in job.processes()[1:] if p.pid != job.pid]
    job.watcher.kill()
    wait_until(lambda: all(map(has_ended, others)))
    os.kill(job.pid, SIGUSR1)
    assert job.next_signal() == SIGUSR1


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_watch_leaves_the_process_running_after_ctrl_c(start, tmp_path):
    target = start(sys.executable, write_job(tmp_path, ECHO))
    target.stdout.readline()
    watcher = start(STORMLOG, "watch", "-o", "recording", target.pid)
    assert "watching process" in watcher.stderr.readline()
    wait_until(lambda: list(tmp_path.glob("recording/watcher-*/samples*")))
    os.killpg(watcher.pid, SIGINT)
    assert watcher.wait(60) == 0
    assert "Watched from outside only" in watcher.stderr.read()
    assert stormlog.analyze(tmp_path / "recording").status == "incomplete"
    target.send_signal(SIGUSR2)
    assert target.stdout.readline() == f"got {SIGUSR2:d}\n"
