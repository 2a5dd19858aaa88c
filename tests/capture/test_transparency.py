"""The job behaves as it does without Stormlog."""

import os
import subprocess
import sys

import pexpect
import pytest

import stormlog
from support import STORMLOG, cli, run_job, write_job

INTROSPECTION = """
    import __main__, gc, os, random, signal, sys, threading, warnings
    print(sys.argv, sys.orig_argv[1:], sys.path, sys.flags, os.getcwd())
    print(__name__, getattr(__main__, "__file__", None), __spec__ and __spec__.name, dir(__main__))
    print(sys.stdin.read())
    print([signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print(threading.active_count(), sys.gettrace(), sys.getprofile(), gc.get_threshold())
    print(sys.excepthook is sys.__excepthook__, warnings.filters)
    print(sorted(name for name in os.environ if "STORMLOG" not in name and name != "PYTHONPATH"))
    print([name for name in ("numpy", "typer", "rich") if name in sys.modules])
    def inner():
        raise KeyError("inner")
    try:
        inner()
    except KeyError as error:
        print("to stderr", file=sys.stderr)
        raise ValueError("outer") from error
"""
OUR_OPTIONS = ["-o", "x", "--help", "--", "--interval", "-m", "", "two words", "--version"]


def same_as_bare(folder, arguments, *, ours=None, env=None):
    """Run `python ARGUMENTS` both ways, and return what the job printed."""
    bare = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **(env or {})},
        input="typed",
        capture_output=True,
        text=True,
        check=False,
    )
    run = cli("run", "-o", "recording", *(ours or arguments), cwd=folder, env=env, input="typed")
    assert run.stdout == bare.stdout
    assert run.stderr.partition("\nStormlog: ")[0] == bare.stderr
    assert run.returncode == bare.returncode
    assert stormlog.load(folder / "recording").timeline("python_modules"), "no recorder ran"
    return bare


@pytest.mark.parametrize("form", ["script", "module", "command", "folder"])
def test_a_job_sees_and_prints_what_it_would_alone(tmp_path, form):
    source = write_job(tmp_path, INTROSPECTION).read_text()
    (tmp_path / "app").mkdir()
    write_job(tmp_path / "app", source, "__main__.py")
    arguments = {
        "script": ["job.py"],
        "module": ["-m", "job"],
        "command": ["-c", source],
        "folder": ["app"],
    }[form] + OUR_OPTIONS
    ours = ["--", sys.executable, *arguments] if form == "command" else None
    bare = same_as_bare(tmp_path, arguments, ours=ours)
    assert bare.stderr.endswith("ValueError: outer\n")


def test_seeded_random_streams_are_not_drawn_from(tmp_path):
    source = """
        import random, sys, time
        import numpy as np
        import stormlog
        random.seed(1), np.random.seed(1)
        for _ in range(12):
            with stormlog.phase("draw"):
                print(random.random(), np.random.rand())
                time.sleep(0.05)
        sys.exit(7)
    """
    write_job(tmp_path, source)
    assert same_as_bare(tmp_path, ["job.py"]).returncode == 7


@pytest.mark.parametrize("ending", ["", "import absent_module"])
def test_the_users_own_sitecustomize_runs_once(tmp_path, ending):
    (tmp_path / "site").mkdir()
    # The `stormlog` command is a Python too, and would run it as well.
    source = f"import sys\nif sys.argv == ['job.py']: print('customized'); {ending}"
    write_job(tmp_path / "site", source, "sitecustomize.py")
    write_job(tmp_path, "import sys; print(sys.modules.get('sitecustomize'), sys.path)")
    bare = same_as_bare(tmp_path, ["job.py"], env={"PYTHONPATH": str(tmp_path / "site")})
    assert bare.stdout.count("customized") == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_work_as_usual_and_are_recorded(tmp_path, method):
    source = f"""
        import multiprocessing, os, time, warnings
        import stormlog

        def work():
            with stormlog.phase("in the child"):
                stormlog.step()

        if __name__ == "__main__":
            warnings.simplefilter("always")
            child = multiprocessing.get_context({method!r}).Process(target=work)
            child.start()
            child.join()
            print(os.getpid(), child.pid, child.exitcode)
    """
    run = run_job(tmp_path, source)
    parent, child, code = map(int, run.process.stdout.split())
    assert code == 0
    assert run.process.stderr.startswith("\nStormlog: completed")
    roles = {process.pid: process.role for process in run.recording.processes}
    assert (roles[parent], roles[child]) == ("main", "child")
    assert [phase["path"] for phase in run.report["phases"]] == [["in the child"]]


def test_only_the_jobs_own_threads_make_python_warn_of_a_fork(tmp_path):
    source = """
        import os, threading, time, warnings

        def warnings_of_a_fork():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                os.wait() if os.fork() else os._exit(0)
            return len(caught)

        print(warnings_of_a_fork())
        import numpy  # whose threads end during a fork
        print(warnings_of_a_fork())
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        print(warnings_of_a_fork(), len(warnings.filters))
    """
    write_job(tmp_path, source)
    same_as_bare(tmp_path, ["job.py"])


def test_a_job_may_close_every_descriptor_and_reuse_them(tmp_path):
    source = """
        import os, time
        os.closerange(3, 256)
        files = [open(f"file{n}", "w") for n in range(8)]
        time.sleep(0.7)
    """
    run = run_job(tmp_path, source)
    assert [path.read_text() for path in tmp_path.glob("file*")] == [""] * 8
    assert run.recording.timeline("python_modules").times_s[-1] > 0.7


def test_no_thread_of_ours_is_still_to_start_when_python_shuts_down():
    """Up to Python 3.11.5, it would crash the process."""
    source = """if True:
        import atexit, sys
        atexit.register(lambda: print(len(threads._starting)))
        from stormlog._process import threads as threads
        sys.setswitchinterval(60)
        threads.spawn(lambda: None, print)
    """
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "0\n"


def test_inherited_descriptors_reach_the_job(tmp_path):
    with open(tmp_path / "log", "w") as log:
        command = f"import os; os.write({log.fileno()}, b'hello')"
        cli("run", "--", sys.executable, "-c", command, cwd=tmp_path, pass_fds=[log.fileno()])
    assert (tmp_path / "log").read_text() == "hello"


def test_a_command_inherits_its_environment_with_two_variables_added(tmp_path):
    command = [STORMLOG, "run", "--", "/usr/bin/env"]
    output = subprocess.check_output(command, cwd=tmp_path, env={"ONLY": "this"}, text=True)
    names = {line.partition("=")[0] for line in output.splitlines()}
    assert names == {"ONLY", "PYTHONPATH", "_STORMLOG_RUN"}


def test_the_exit_code_survives_a_parent_that_ignores_its_children(tmp_path):
    launcher = (
        "import os, signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
        " os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", launcher, STORMLOG, "run", "--", "sh", "-c", "exit 5"]
    assert subprocess.call(command, cwd=tmp_path) == 5


def test_input_pdb_and_ctrl_c_work_in_a_terminal(tmp_path):
    source = """
        import sys, time
        name = input("name? ")
        breakpoint()
        print("terminal:", sys.stdin.isatty(), sys.stdout.isatty())
        while True:
            time.sleep(0.05)
    """
    write_job(tmp_path, source)
    arguments = ["run", "-o", "recording", "job.py"]
    with pexpect.spawn(STORMLOG, arguments, cwd=tmp_path, timeout=60, encoding="utf-8") as terminal:
        terminal.expect_exact("name? ")
        terminal.sendline("ada")
        terminal.expect_exact("(Pdb) ")
        terminal.sendline("p name.upper()")
        terminal.expect_exact("'ADA'")
        terminal.sendline("continue")
        terminal.expect_exact("terminal: True True")
        # After `continue`, pdb takes Ctrl+C for a wish to come back.
        terminal.sendintr()
        terminal.expect_exact("(Pdb) ")
        terminal.sendline("import os; os._exit(0)")
        terminal.expect_exact("Stormlog: completed")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
