"""Have gdb start a thread in a Python process, at a point where that is safe.

gdb calls nothing where it happens to stop the job, which may be inside `malloc` or the GIL's
machinery. It waits for a thread to enter a function at which Python expects other code to run. No
bytecode runs on that thread either, since a signal handler of the job's could raise in it.
"""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from stormlog._capture.attach.targets import Refusal, Target
from stormlog._process.host.mappings import mapped_by
from stormlog._process.host.process import status_field, status_number

# Their callers hold the GIL, and are about to let other threads or signal handlers run.
_SAFE_POINTS = ("PyEval_SaveThread", "PyErr_CheckSignals", "Py_MakePendingCalls")
# A loop of pure Python may reach none of those. At these, it can be asked to.
_BUSY_POINTS = ("PyObject_Malloc", "PyObject_Free", "PyMem_Malloc", "malloc", "calloc")
# A running process never gets there, so our calls return to it.
_RETURN_POINT = "Py_Main"
_ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_CHANGED_REGISTERS = (*_ARGUMENT_REGISTERS, "rax", "r10", "r11", "rsp", "rip")
# Python repeats these calls when they are interrupted: read, poll, select, accept, recvfrom, wait4,
# futex, restart_syscall, clock_nanosleep, pselect6, ppoll and accept4, by their numbers on x86-64.
_REPEATED_CALLS = (0, 7, 23, 43, 45, 61, 202, 219, 230, 270, 271, 288)
_EINTR, _RESTART_CODES = -4, (-512, -514, -516)
_MOST_LIBC_FRAMES = 12
# It ends gdb's wait. A signal to gdb itself could make it leave in the middle of a call.
_GIVE_UP = "SIGURG"
_SETTINGS = (
    *(
        "debuginfod enabled off",
        "index-cache enabled off",
        "auto-load off",
        "auto-solib-add off",
        "confirm off",
    ),
    *("libthread-db-search-path /nonexistent", "debug-file-directory /nonexistent"),
    *("exec-file-mismatch off", "language c", "pagination off", "print thread-events off"),
)
_PYTHON_LIBRARY = re.compile(rb"/libpython\d\.\d[^/]*$")
_C_LIBRARY = re.compile(rb"/(libc[.-]|libpthread|ld-)[^/]*$")
_STARTED, _GAVE_UP = "stormlog: started", "stormlog: gave up"
_MISSED = "stormlog: missed a thread"
_ATTEMPTS = 5
_POLL_S, _LEAVE_S, _OTHER_TRACER_S = 0.05, 10.0, 5.0


def start_thread(
    target: Target, source: str, folder: Path, wait_s: float, is_over: Callable[[], bool]
) -> None:
    """Run `source` on a new thread of the target's. `folder` is a private one."""
    if not (gdb := shutil.which("gdb")):
        when = (
            "before Python 3.14" if target.version < (3, 14) else "where `sys.remote_exec` fails,"
        )
        raise Refusal(
            f"{when} that needs gdb, which is not on the PATH",
            "Install it, as with `apt-get install gdb` or `conda install -c conda-forge gdb`.",
        )
    script, data = (folder / f"{target.pid}.{kind}" for kind in ("gdb", "data"))
    until_s, said = time.monotonic() + wait_s, ""
    # It also gives up at a safe point where an exception is on its way, or Python is starting.
    for _ in range(_ATTEMPTS):
        if is_over() or time.monotonic() >= until_s:
            break
        _check_traceable(target.pid)
        script.write_text("\n".join(_script(target, source, data)) + "\n")
        said = _run(gdb, script, target, until_s, is_over)
        if _STARTED in said:
            return
        # Another `stormlog attach` may have got there first.
        if _GAVE_UP not in said and "already traced" not in said:
            raise Refusal(f"gdb failed ({_error_in(said)})")
    if _MISSED in said:
        raise Refusal("gdb could not stop all of its threads", "Attach again.")
    raise Refusal(
        f"it came to no safe point in {wait_s:g} s, as during one long call into native code",
        "Attach again once that call has returned.",
    )


def _check_traceable(pid: int) -> None:
    # Another `stormlog attach` takes only a moment.
    until_s = time.monotonic() + _OTHER_TRACER_S
    while tracer := max(status_number(b"TracerPid", t) for t in os.listdir(f"/proc/{pid}/task")):
        if time.monotonic() > until_s:
            raise Refusal(f"process {tracer} is debugging it", "Attach again when that has left.")
        time.sleep(_POLL_S)
    for path in (file.path for file in mapped_by(pid) if file.path.endswith(b" (deleted)")):
        if _C_LIBRARY.search(path) or _PYTHON_LIBRARY.search(path):
            name = os.fsdecode(path).removesuffix(" (deleted)")
            raise Refusal(f"{name} was replaced while it ran, so gdb would misplace its functions")
    if b"shstk" in status_field(b"x86_Thread_features", pid):
        raise Refusal("it has a shadow stack, on which a debugger's call would crash it")


def _run(
    gdb: str, script: Path, target: Target, until_s: float, is_over: Callable[[], bool]
) -> str:
    """Returns what gdb said. It is never killed, which would leave its breakpoints in the job."""
    settings = [word for setting in _SETTINGS for word in ("-iex", f"set {setting}")]
    with (log := script.with_suffix(".log")).open("wb") as output:
        # With a session of its own and no pipe, it finishes whatever becomes of us.
        debugger = subprocess.Popen(
            [os.path.abspath(gdb), "-nx", "-batch", *settings, "-x", script.name],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=script.parent,
            env=os.environ | {"LC_ALL": "C", "DEBUGINFOD_URLS": "", "SHELL": "/bin/sh"},
            start_new_session=True,
        )
    while debugger.poll() is None:
        now_s = time.monotonic()
        until_s = min(until_s, now_s) if is_over() else until_s
        if now_s > until_s + _LEAVE_S:
            return _GAVE_UP
        if now_s >= until_s and status_number(b"TracerPid", target.pid) == debugger.pid:
            with suppress(psutil.Error):
                target.process.send_signal(signal.Signals[_GIVE_UP])
        time.sleep(_POLL_S)
    # One that crashed as it attached has left its SIGSTOP behind.
    if debugger.returncode < 0 and target.process.status() == psutil.STATUS_STOPPED:
        target.process.resume()
    return log.read_text(errors="replace").strip()


def _error_in(said: str) -> str:
    lines = [line for line in said.splitlines() if not line.startswith("[Inferior")]
    return (lines or ["it said nothing"])[-1].strip().rstrip(".")[:200]


def _script(target: Target, source: str, data: Path) -> Iterator[str]:
    yield from ("handle all nostop noprint pass", "handle SIGINT nostop noprint pass")
    yield f"handle {_GIVE_UP} nostop noprint nopass"
    yield from _attach(target, data.with_suffix(".so"))
    yield from _leave_unless_all_are_stopped(target)
    # Any that is missing ends the script here, before the job has been touched.
    yield from (f"set $known = &{name}" for name in (*_SAFE_POINTS, _RETURN_POINT))
    if _is_x86():
        yield from _wake_main_thread(target)
    yield from _wait_for(*_SAFE_POINTS, *_BUSY_POINTS)
    yield f"if {_is_at(*_BUSY_POINTS)}"
    yield from _call("Py_IsInitialized")
    yield "if (int) $result"
    yield from _call("Py_AddPendingCall", "&PyErr_CheckSignals", 0)
    yield from ("end", *_wait_for(*_SAFE_POINTS), "end")
    yield from _call("__errno_location")
    yield from ("set $errno_at = (int *) $result", "set $errno = *$errno_at")
    # Calls into Python would lose an exception that is on its way.
    yield from (*_call("Py_IsInitialized"), "set $is_ready = (int) $result")
    yield from ("if $is_ready", *_call("PyErr_Occurred"), "set $is_ready = !$result", "end")
    yield from ("if $is_ready", *_start_exec(source, data), "end")
    yield from ("set *$errno_at = $errno", "detach")
    yield from ("if !$is_ready", rf"echo {_GAVE_UP}\n", "end")


def _attach(target: Target, link: Path) -> Iterator[str]:
    """The job stands still while gdb reads symbols, and Python's debug data can take seconds."""
    yield from (f"file -readnever /proc/{target.pid}/exe", f"attach {target.pid}")
    yield r"sharedlibrary /libc[.-]\|/ld-musl"
    files = mapped_by(target.pid)
    if library := next((file for file in files if _PYTHON_LIBRARY.search(file.path)), None):
        # Its own name might mean something to gdb.
        link.unlink(missing_ok=True)
        link.symlink_to(os.fsdecode(library.path))
        yield f"add-symbol-file {link.name} -readnever -o {library.start}"


def _leave_unless_all_are_stopped(target: Target) -> Iterator[str]:
    """A thread that gdb does not trace would meet a breakpoint, and SIGTRAP would kill the job.

    gdb can miss one that is starting, or that another debugger has. Once it has all of them, the
    kernel gives it each new one.
    """
    count = f"{target.pid}.threads"
    yield f"shell sed -n 's/^Threads:/set $missed =/p' /proc/{target.pid}/status > {count}"
    yield from (f"source {count}", "thread apply all set $missed = $missed - 1")
    yield from ("if $missed != 0", "detach", rf"echo {_MISSED}, {_GAVE_UP}\n", "quit", "end")


def _start_exec(source: str, data: Path) -> Iterator[str]:
    """`_thread.start_new_thread(exec, (source, {}))`, through the C API."""
    texts = ["builtins", "exec", "_thread", "start_new_thread", "O(s{})", source]
    content = b"".join(text.encode() + b"\0" for text in texts)
    data.write_bytes(content)
    builtins, run, module, start, types, code = (
        f"$texts + {sum(len(text) + 1 for text in texts[:index])}" for index in range(len(texts))
    )
    yield from (*_call("PyMem_RawMalloc", len(content)), "set $texts = $result")
    yield f"restore {data.name} binary $texts"
    yield from _call("PyImport_AddModule", builtins)
    yield from (*_call("PyObject_GetAttrString", "$result", run), "set $exec = $result")
    yield from _call("PyImport_AddModule", module)
    yield from _call("PyObject_CallMethod", "$result", start, types, "$exec", code)
    yield from ("if $result", rf"echo {_STARTED}\n", "else", *_call("PyErr_Clear"))
    yield from (r"echo Python could not start a thread\n", "end", *_call("PyMem_RawFree", "$texts"))


def _is_at(*functions: str) -> str:
    return " || ".join(f"$pc == (long) &{name}" for name in functions)


def _wait_for(*functions: str) -> Iterator[str]:
    yield from (f"break *{name}" for name in functions)
    yield from (f"handle {_GIVE_UP} stop", "continue", "delete")
    yield f"handle {_GIVE_UP} nostop noprint"
    yield from (f"if !({_is_at(*functions)})", "detach", rf"echo {_GAVE_UP}\n", "quit", "end")


def _is_x86() -> bool:
    return os.uname().machine == "x86_64"


def _call(function: str, *arguments: object) -> Iterator[str]:
    """Call it on a thread that stands at the start of a function, and set `$result`.

    Before version 14, gdb's own calls fail half way on processors with AMX, as it cannot restore
    their vector registers. None of those is in use where we stop, so on x86-64 we leave them alone.
    """
    values = [f"(long) ({argument})" for argument in arguments]
    if not _is_x86():
        yield f"set $result = ((long (*)()) {function})({', '.join(values)})"
        return
    yield from (f"set $function = (long) &{function}", f"tbreak *{_RETURN_POINT}")
    yield from (f"set $saved_{name} = (long) ${name}" for name in _CHANGED_REGISTERS)
    # Past the red zone, and aligned as a `call` instruction leaves it.
    yield "set $stack = (($saved_rsp - 256) & ~15) - 8"
    yield f"set *(long *) $stack = (long) &{_RETURN_POINT}"
    yield from (
        f"set ${r} = {value}" for r, value in zip(_ARGUMENT_REGISTERS, values, strict=False)
    )
    yield from ("set $rax = 0", "set $rsp = $stack", "set $rip = $function")
    yield from (f"while !({_is_at(_RETURN_POINT)})", "continue", "end", "set $result = (long) $rax")
    yield from (f"set ${name} = $saved_{name}" for name in _CHANGED_REGISTERS)


def _wake_main_thread(target: Target) -> Iterator[str]:
    """Interrupt its wait as a signal would, if Python itself made the call and so will repeat it.

    Otherwise a job that only waits, as an idle server does, would never come to a safe point.
    """
    libc, python, program = ["0"], ["0"], os.fsencode(target.process.exe())
    for file in mapped_by(target.pid):
        name, inside = os.path.basename(file.path), f"$at >= {file.start} && $at < {file.end}"
        is_standard = b"/lib-dynload/" in file.path and not name.startswith(b"_ctypes")
        is_program = target.python and file.path.startswith(program)
        if file.is_code and _C_LIBRARY.search(file.path):
            libc.append(inside)
        elif file.is_code and (is_program or is_standard or _PYTHON_LIBRARY.search(file.path)):
            python.append(inside)
    is_repeated = " || ".join(f"$orig_rax == {number}" for number in _REPEATED_CALLS)
    is_waiting = " || ".join(f"$rax == {code}" for code in _RESTART_CODES)
    yield from ("thread 1", f"if ({is_repeated}) && ({is_waiting})")
    # With a count, `up` does not fail where the stack ends.
    yield from ("set $at = (long) $pc", "set $frames = 0")
    yield f"while ({' || '.join(libc)}) && $frames++ < {_MOST_LIBC_FRAMES}"
    yield from ("up-silently 1", "set $at = (long) $pc", "end")
    yield from ("select-frame 0", f"if {' || '.join(python)}")
    yield from (f"set $rax = {_EINTR}", "set $orig_rax = -1", "end", "end")
