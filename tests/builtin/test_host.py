"""The host's figures: real processes, and cgroups as folders."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import pytest

import stormlog
from stormlog._builtin.host.limits import device_of, read_limits
from stormlog._capture.tree import ProcessTree
from stormlog._process.host import shares
from stormlog._process.host.identity import birth_of
from stormlog._process.host.listing import parent_of
from stormlog._process.host.machine import Machine
from stormlog._process.host.process import read_memory
from support import MIB, STORMLOG, run_job, wait_until, write_job

GIB = 2**30


def recorded_until(start, folder, source, processes, least_bytes, **variables):
    """The job prints when it is ready, and ends with its input, once its total has been read."""
    write_job(folder, source)
    watcher = start(STORMLOG, "run", "-o", "recording", "job.py", env=os.environ | variables)
    watcher.stdout.readline()

    def is_read():
        recording = stormlog.load(folder / "recording")
        has_all = len(recording.timelines("pss_bytes")) == processes
        return has_all and (total := recording.timeline("job_bytes")) and total.peak > least_bytes

    wait_until(is_read)
    watcher.communicate()
    assert watcher.returncode == 0
    return folder / "recording"


def test_pages_shared_by_forks_count_once(start, tmp_path):
    source = """
        import os
        shared = b"x" * (150 * 2**20)
        for _ in range(3):
            if os.fork() == 0:
                own = b"y" * (30 * 2**20)
                os.read(0, 1)
                os._exit(0)
        print(flush=True)
        for _ in range(3):
            os.wait()
    """
    path = recorded_until(start, tmp_path, source, 4, 240 * MIB)
    assert sum(t.peak for t in stormlog.load(path).timelines("rss_bytes")) > 4 * 150 * MIB
    # The rest is Python itself, and the pages that each fork copies.
    assert 240 * MIB < stormlog.analyze(path).peak_bytes < 340 * MIB


def test_queued_shared_memory_counts_once_and_only_if_it_is_the_jobs(start, tmp_path):
    source = """
        import mmap, os, tempfile

        def filled(file):
            os.posix_fallocate(file.fileno(), 0, 100 * 2**20)
            return file

        ours = [filled(tempfile.TemporaryFile(dir="/dev/shm")) for _ in range(3)]
        read, untouched = (mmap.mmap(file.fileno(), 0) for file in ours[:2])
        read[::4096]
        named = f"/dev/shm/torch_{os.getpid()}_1_0"
        filled(open(named, "wb")).close()
        theirs = open(os.environ["THEIRS"], "r+b")
        if os.fork() == 0:
            read[::4096]
            print(flush=True)
            os.read(0, 1)
            os._exit(0)
        os.wait()
        os.remove(named)
    """
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as theirs:
        os.posix_fallocate(theirs.fileno(), 0, 100 * MIB)
        path = recorded_until(start, tmp_path, source, 2, 400 * MIB, THEIRS=theirs.name)
    assert 400 * MIB < stormlog.analyze(path).peak_bytes < 490 * MIB


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_a_spike_between_samples_is_the_kernels_peak(tmp_path, ending):
    source = f"""
        import os
        b"x" * (200 * 2**20)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
        {ending}
    """
    run = run_job(tmp_path, source, "--interval", "60")
    assert run.report["peak_bytes"] == pytest.approx(int(run.process.stdout) * 1024, rel=0.01)


def test_the_peaks_of_processes_that_take_turns_do_not_add(tmp_path):
    source = """
        import subprocess, sys
        for _ in range(2):
            subprocess.run([sys.executable, "-c", "import time; x = b'x' * 2**27; time.sleep(0.3)"])
    """
    assert 128 * MIB < run_job(tmp_path, source).report["peak_bytes"] < 220 * MIB


def test_a_process_that_ends_while_it_is_described_keeps_its_birth(monkeypatch):
    """Without one it would count twice, as a stranger to its own recorder."""
    child = subprocess.Popen(["sleep", "60"])
    birth = birth_of(child.pid)

    def ask_and_end(pid):
        parent = parent_of(pid)
        child.kill()
        child.wait()
        return parent

    monkeypatch.setattr("stormlog._capture.tree.parent_of", ask_and_end)
    (seen,) = ProcessTree(child.pid)._describe(0.0)
    assert (seen.pid, seen.birth) == (child.pid, birth)


def test_an_orphan_is_the_jobs_if_it_has_its_environment():
    def orphan(**env):
        command = ["sh", "-c", "sleep 60 >/dev/null & echo $!"]
        return int(subprocess.check_output(command, env=os.environ | env))

    mark = os.urandom(8).hex()
    tree = ProcessTree(os.getpid(), mark=mark)
    orphans = [orphan(_STORMLOG_RUN=mark), orphan(), orphan(_STORMLOG_RUN=mark, SLURM_JOB_ID="x")]
    try:
        wait_until(lambda: (tree.update(), orphans[0] in tree.pids)[1])
        assert set(tree.pids).isdisjoint(orphans[1:])
    finally:
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)


def test_following_the_tree_calls_nothing_that_the_job_has_mocked():
    tree = ProcessTree(os.getpid())
    with mock.patch("os.listdir") as listdir, mock.patch("builtins.open") as opened:
        seen = tree.update()
    assert os.getpid() in [process.pid for process in seen]
    assert not (listdir.called or opened.called)


def test_the_c_heap_tells_used_from_freed(tmp_path):
    source = """
        blocks = [b"x" * 2**16 for _ in range(1600)]
        del blocks[::2]
        import os, stormlog
        with stormlog.record("block"):
            pass
    """
    run = run_job(tmp_path, source)
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 33):
        assert "Not measured: the C heap" in " ".join(run.report["notes"])
        return
    used, free = (run.recording.timeline(f"heap_{part}_bytes").last for part in ("used", "free"))
    assert 50 * MIB < used < 70 * MIB
    assert 48 * MIB < free < 60 * MIB


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs cc on Linux")
def test_the_c_heap_is_not_read_where_another_allocator_is_loaded(tmp_path):
    source = """
        void *__libc_memalign(unsigned long, unsigned long);
        int posix_memalign(void **block, unsigned long alignment, unsigned long size) {
            return (*block = __libc_memalign(alignment, size)) ? 0 : 12;
        }
    """
    library = tmp_path / "allocator.so"
    command = ["cc", "-shared", "-fPIC", "-o", library, write_job(tmp_path, source, "allocator.c")]
    subprocess.run(command, check=True)
    run = run_job(tmp_path, "pass", env={"LD_PRELOAD": str(library)})
    assert "another allocator, such as jemalloc" in " ".join(run.report["notes"])


def test_shared_memory_is_read_from_its_file_system():
    figures = read(Machine(os.getpid()))
    shm = os.statvfs("/dev/shm")
    assert figures["shm_used_bytes"] + figures["shm_free_bytes"] == shm.f_blocks * shm.f_frsize


def read(machine):
    return {series.name: value for series, value in read_limits(machine).items()}


def machine_with(root, files):
    defaults = {
        "proc/meminfo": "MemTotal:  16777216 kB\nMemFree: 1 kB\nMemAvailable:  8388608 kB",
        "proc/vmstat": "pgfault 5\noom_kill 77",
    }
    for name, text in (defaults | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Machine(7, root)


def stat(prefix=""):
    """Of 500 MiB of page cache, 200 are shared memory, which the kernel cannot drop."""
    mib = {"file": 500, "cache": 500, "shmem": 200, "active_file": 280, "inactive_file": 20}
    return "\n".join(f"{prefix}{name} {count * MIB}" for name, count in mib.items())


def v1(folder, limit):
    return {
        f"{folder}/memory.limit_in_bytes": limit,
        f"{folder}/memory.usage_in_bytes": 900 * MIB,
        f"{folder}/memory.stat": f"inactive_file 1\nactive_file 1\n{stat('total_')}",
        f"{folder}/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2",
    }


def v2(folder, limit, current=900 * MIB):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": current,
        f"{folder}/memory.stat": stat(),
        f"{folder}/memory.events": "oom 9\noom_kill 2\noom_group_kill 0",
    }


V1_MOUNT = "31 1 0:2 {} /cg/memory rw shared:1 - cgroup cgroup rw,memory"
V2_MOUNT = "30 1 0:1 / /cg rw - cgroup2 cgroup2 rw,nsdelegate"
OTHER_MOUNTS = "1 0 8:1 / / rw - ext4 /dev/sda rw\n32 1 0:3 / /cg/cpu rw - cgroup cgroup rw,cpu"
NO_V1_LIMIT = 9223372036854771712
HIERARCHICAL = f"hierarchical_memory_limit {GIB}\n{stat('total_')}"
LIMITED = {
    "v2": ("0::/a/b", V2_MOUNT, v2("cg/a", "max", 0) | v2("cg/a/b", GIB)),
    "v2, in a container": ("0::/", V2_MOUNT, v2("cg", GIB)),
    "v2, a lower limit above": ("0::/a/b", V2_MOUNT, v2("cg/a", GIB) | v2("cg/a/b", 2 * GIB, 0)),
    "v2, the same limit above": ("0::/a/b", V2_MOUNT, v2("cg/a", GIB) | v2("cg/a/b", GIB, 0)),
    "v1": ("5:cpu:/x\n4:memory:/a", V1_MOUNT.format("/"), v1("cg/memory/a", GIB)),
    "v1, in a container": (
        "4:memory:/docker/c",
        V1_MOUNT.format("/docker/c"),
        v1("cg/memory", GIB),
    ),
    "v1, a limit out of sight": (
        "4:memory:/pod/c",
        V1_MOUNT.format("/pod/c"),
        v1("cg/memory", NO_V1_LIMIT) | {"cg/memory/memory.stat": HIERARCHICAL},
    ),
    "hybrid": (
        "4:memory:/a\n0::/a",
        f"{V2_MOUNT}\n{V1_MOUNT.format('/')}",
        v1("cg/memory/a", GIB) | v2("cg/a", 2 * GIB),
    ),
}
UNLIMITED = {
    "v2": ("0::/a", V2_MOUNT, v2("cg/a", "max")),
    "v2, above the RAM": ("0::/a", V2_MOUNT, v2("cg/a", 64 * GIB)),
    "v1": ("4:memory:/a", V1_MOUNT.format("/"), v1("cg/memory/a", NO_V1_LIMIT)),
    "not mounted": ("0::/a", "", {}),
    "no membership": ("", V2_MOUNT, {}),
}


def in_cgroup(root, membership, mounts, files):
    proc = {"proc/7/cgroup": membership, "proc/self/mountinfo": f"{OTHER_MOUNTS}\n{mounts}"}
    return machine_with(root, proc | files)


@pytest.mark.parametrize("layout", LIMITED)
def test_the_binding_cgroup_limit_is_the_hosts_capacity(tmp_path, layout):
    machine = in_cgroup(tmp_path, *LIMITED[layout])
    assert (device_of(machine).capacity_bytes, device_of(machine).model) == (GIB, "cgroup limit")
    assert read(machine) == {
        "free_bytes": 8 * GIB,
        "cgroup_used_bytes": 600 * MIB,
        "cgroup_free_bytes": 424 * MIB,
        "oom_kills": 2,
    }


@pytest.mark.parametrize("layout", UNLIMITED)
def test_without_a_lower_limit_the_capacity_is_the_ram(tmp_path, layout):
    device = device_of(in_cgroup(tmp_path, *UNLIMITED[layout]))
    assert (device.capacity_bytes, device.model) == (16 * GIB, "RAM")


def test_what_the_kernel_does_not_show_is_unknown(tmp_path):
    assert read(machine_with(tmp_path / "root", {}))["oom_kills"] == 77
    bare = Machine(7, tmp_path / "empty")
    assert device_of(bare).capacity_bytes is None
    assert set(read(bare).values()) == {None}


@pytest.mark.parametrize(("newest_pids", "looks"), [((7, 7), 1), ((7, 8), 2), ((None, None), 2)])
def test_a_census_is_looked_for_again_only_if_a_process_may_have_begun(
    monkeypatch, newest_pids, looks
):
    census_of = mock.Mock(side_effect=[None, 8])
    monkeypatch.setattr(shares, "census_of", census_of)
    monkeypatch.setattr(shares, "newest_pid", iter(newest_pids).__next__)
    read, _ = shares.Shares().read({os.getpid(): read_memory(os.getpid())})
    # With a census's copy about, and no earlier reading, the share cannot be told.
    assert (census_of.call_count, bool(read)) == (looks, looks == 1)
