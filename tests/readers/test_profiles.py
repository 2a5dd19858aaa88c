import gzip
import subprocess
import sys
from importlib.util import find_spec

import pytest

import stormlog
from stormlog._reports.words import other_figures
from support import MIB, write_job

JOB = """
    import jax
    import jax.numpy as jnp

    first, second = jax.devices()
    large = jnp.ones(2**20, device=first)
    small = jax.device_put(jnp.arange(2**18), second)
    jax.block_until_ready((large, small))
    jax.profiler.save_device_memory_profile("memory.prof")
"""


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    if not find_spec("jax"):
        pytest.skip("JAX writes the profile")
    folder = tmp_path_factory.mktemp("profile")
    write_job(folder, JOB)
    env = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "job.py"], cwd=folder, env=env, check=True)
    return (folder / "memory.prof").read_bytes()


@pytest.mark.parametrize("encode", [bytes, gzip.decompress])
def test_buffers_are_given_by_device_and_line_and_executables_apart(read, profile, encode):
    report = read(encode(profile))
    assert [round(use.allocated_bytes / MIB, 2) for use in report.devices] == [4, 1]
    assert [(f.location.line, f.bytes) for f in report.findings] == [(5, 4 * MIB), (6, MIB)]
    figures = report.file.figures
    assert figures["buffer_bytes"] == sum(use.allocated_bytes for use in report.devices)
    assert figures["total_live_bytes"] == figures["buffer_bytes"] + figures["executable_bytes"]
    assert not report.file.partial


def field(number, content):
    return bytes([number * 8 + 2, len(content)]) + content


@pytest.mark.parametrize(
    ("count", "size", "is_whole"), [(1, -1, True), (3, -3, True), (1, -9, False)]
)
def test_a_tpus_executables_have_an_unknown_size(read, count, size, is_whole):
    def sample(values, kind):
        return field(2, field(2, values) + field(3, bytes([8, 3, 16, kind])))

    words = (b"", b"space", b"bytes", b"kind", b"buffer", b"executable", b"count")
    types = field(1, bytes([8, 1, 16, 6])) + field(1, bytes([8, 1, 16, 2]))
    samples = sample(bytes([1, 10]), 4) + sample(bytes([count, 256 + size, *[255] * 8, 1]), 5)
    report = read(types + samples + b"".join(field(6, word) for word in words))
    assert (report.peak_bytes, report.file.partial) == (10, not is_whole)
    if is_whole:
        assert list(other_figures(report)) == [
            "In the file: total live unknown | buffer 10 B | executable unknown | samples 2"
        ]


def test_executables_count_towards_no_device(read):
    def sample(size, kind):
        return field(2, field(2, bytes([size])) + field(3, bytes([8, 3, 16, kind])))

    words = (b"", b"space", b"bytes", b"kind", b"buffer", b"executable")
    content = field(1, bytes([8, 1, 16, 2])) + sample(10, 4) + sample(100, 5)
    report = read(content + b"".join(field(6, word) for word in words))
    assert [use.allocated_bytes for use in report.devices] == [10]
    assert report.file.figures["executable_bytes"] == 100
    with pytest.raises(stormlog.StormlogError, match="not one of memory"):
        read(content + b"".join(field(6, word.replace(b"bytes", b"seconds")) for word in words))


def test_a_cut_profile_gives_its_total_and_no_split(read, profile):
    whole = gzip.decompress(profile)
    report = read(whole[: whole.index(b"allocations") - 10])
    assert report.file.figures["total_live_bytes"] == read(whole).file.figures["total_live_bytes"]
    assert "buffer_bytes" not in report.file.figures
    assert "partial: the profile is cut short" in report.notes[0]
