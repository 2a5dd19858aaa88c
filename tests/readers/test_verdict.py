import attrs
import pytest

from stormlog._analysis.advice import Advisor
from stormlog._analysis.oom.verdict import oom_finding
from stormlog._analysis.settings_advice import SETTINGS_ADVICE
from stormlog._model.oom.figures import Figures, settings_on

GIB = 2**30


def verdict(figures, stored=()):
    return oom_finding(figures, Advisor(stored))


def on_gpu(settings="", framework="torch", stored=(), **sizes_gib):
    sizes = {
        f"{name}_bytes": int(gib * GIB) for name, gib in {"capacity": 100, **sizes_gib}.items()
    }
    return verdict(
        Figures(framework=framework, device="cuda:0", settings=settings_on(settings), **sizes),
        stored,
    )


@pytest.mark.parametrize(
    ("cause", "sizes"),
    [
        ("request_too_large", {"requested": 101}),
        ("process_cap", {"requested": 2, "free": 50, "allocated": 9, "reserved": 9, "allowed": 11}),
        ("unknown", {"requested": 2, "free": 50, "allocated": 9, "reserved": 9, "allowed": 12}),
        ("other_process", {"requested": 5, "free": 1, "allocated": 89, "other_processes": 10}),
        ("live_tensors", {"requested": 5, "free": 1, "allocated": 90, "other_processes": 9}),
        ("live_tensors", {"requested": 15, "free": 1, "allocated": 89, "other_processes": 10}),
        ("outside_allocator", {"requested": 5, "free": 1, "allocated": 79, "outside": 20}),
        ("live_tensors", {"requested": 5, "free": 1, "allocated": 80, "outside": 19}),
        ("fragmentation", {"requested": 5, "free": 1, "allocated": 89, "reserved": 99}),
        # A small cache is scraps, and no room.
        ("live_tensors", {"requested": 5, "free": 1, "allocated": 90, "reserved": 99}),
        ("live_tensors", {"requested": 5, "free": 1, "allocated": 85, "reserved": 94}),
        ("unknown", {"requested": 5, "free": 1, "allocated": 84, "reserved": 93}),
        ("request_too_large", {"requested": 50, "free": 20, "allocated": 60, "reserved": 79}),
        ("unknown", {"requested": 49, "free": 20, "allocated": 60, "reserved": 79}),
        ("live_tensors", {"requested": 30, "free": 1, "allocated": 75, "reserved": 99}),
        ("unknown", {"requested": 30, "free": 1, "allocated": 74, "reserved": 99}),
        # Free memory is what is left, where it is not given.
        ("live_tensors", {"requested": 21, "allocated": 80}),
        ("unknown", {"requested": 19, "allocated": 80}),
        # The cache is not known, and might have covered it.
        ("unknown", {"requested": 5, "free": 1, "allocated": 80}),
        # The request is not known.
        ("live_tensors", {"allocated": 85, "reserved": 99}),
        ("unknown", {"allocated": 84, "reserved": 99}),
        ("live_tensors", {"allocated": 75, "reserved": 76}),
        ("unknown", {"allocated": 74, "reserved": 75}),
        ("other_process", {"free": 1, "allocated": 40, "other_processes": 59}),
        ("unknown", {"free": 1, "allocated": 59, "other_processes": 40}),
        ("unknown", {"free": 40, "allocated": 1, "other_processes": 59}),
        ("outside_allocator", {"free": 1, "allocated": 40, "outside": 59}),
    ],
)
def test_each_cause_begins_at_its_threshold(cause, sizes):
    assert on_gpu(**sizes).cause == cause


def test_the_reason_gives_the_arithmetic():
    why = on_gpu(requested=5, free=1, allocated=80, reserved=99).why
    assert all(part in why for part in ("5.0 GiB", "1.0 GiB free", "19.0 GiB", "missing 4.0 GiB"))


def test_a_request_that_would_fit_an_empty_device_is_not_called_hopeless():
    assert "No amount of freeing" in on_gpu(requested=101).advice
    advice = on_gpu(requested=60, free=20, allocated=60, reserved=79).advice
    assert "chunks" in advice
    assert "No amount of freeing" not in advice


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ("checkpointing", "checkpoint"),
        ("low_precision", "precision"),
        ("sharding", "shard"),
        ("accumulation", "accumulation"),
        ("offloading", "offloading saved activations"),
        ("not_training", "gradient"),
        ("not_training", "activation"),
    ],
)
@pytest.mark.parametrize("sizes", [{"capacity_bytes": 100, "allocated_bytes": 99}, {}])
def test_a_remedy_that_is_in_use_is_never_advised(setting, word, sizes):
    figures = Figures(framework="torch", requested_bytes=5, **sizes)
    assert word in verdict(figures).advice
    in_the_log = verdict(attrs.evolve(figures, settings=frozenset([setting])))
    for finding in (in_the_log, oom_finding(figures, Advisor(settings=[setting]))):
        assert word not in finding.advice
        assert "a smaller batch" in finding.advice


def test_a_program_that_is_rematerialised_and_sharded_is_left_the_other_remedies():
    advisor = Advisor(settings=["checkpointing", "sharding"])
    advice = oom_finding(Figures(compiled_program=True), advisor).advice
    assert advice.endswith(": a smaller batch or sequence or donated arguments.")


def test_a_host_request_above_a_known_limit_is_too_large():
    small, large = (Figures(device="host", requested_bytes=n, capacity_bytes=10) for n in (9, 11))
    assert (verdict(small).cause, verdict(large).cause) == ("host_memory", "request_too_large")


@pytest.mark.parametrize(
    ("framework", "name", "setting"),
    [
        ("torch", "expandable_segments", "PYTORCH_ALLOC_CONF=expandable_segments:True"),
        ("torch", "expandable_segments", "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync"),
        ("torch", "max_split_size_mb", "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"),
        ("tensorflow", "cuda_malloc_async", "TF_GPU_ALLOCATOR=cuda_malloc_async"),
        ("jax", "cuda_async", "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"),
    ],
)
@pytest.mark.parametrize("stored", [(), SETTINGS_ADVICE], ids=["plugin", "log"])
def test_a_setting_that_is_on_is_never_advised(framework, name, setting, stored):
    sizes = {"stored": stored, "requested": 5, "free": 1, "allocated": 80, "reserved": 99}
    assert name in on_gpu("expandable_segments:False", framework, **sizes).advice
    assert name not in on_gpu(setting, framework, **sizes).advice
