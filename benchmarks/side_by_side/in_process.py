"""What the calls cost that a program makes itself."""

from side_by_side.table import Row
from side_by_side.tools import in_turns

# The ends of phases that are closer than this can share a reading.
_APART_S = 30e-6


def _compare(bench, cases, rounds):
    """A case is a title, and for each side a framework and a request to guests/calls.py."""
    guests = {}

    def ask(key):
        tool, framework, request = key
        if (tool, framework) not in guests:
            guests[tool, framework] = bench.start(tool, framework, script="calls.py")
        return guests[tool, framework].ask(request)

    sides = {
        title: {tool: (tool, *side) for tool, side in zip(("ours", "0.4.3"), both, strict=False)}
        for title, both in cases.items()
    }
    keys = list(dict.fromkeys(key for both in sides.values() for key in both.values()))
    results = in_turns(keys, rounds, ask)
    for title, both in sides.items():
        yield title, {tool: results[key] for tool, key in both.items()}


def sampling(bench):
    tracker, record = "tracker 1", "record 1"
    cases = {
        "`record()`": [("none", record), ("none", tracker)],
        "`CPUMemoryTracker`": [("none", tracker)] * 2,
        "TensorFlow's tracker": [("tensorflow", tracker)] * 2,
        # On a CPU, 0.4.3's tracker for JAX takes no samples.
        "JAX's tracker": [("jax", tracker), ("none", tracker)],
        "only waking and reading `/proc`": [("none", "least_sampling 1")],
    }
    for title, figures in _compare(bench, cases, 2 if bench.quick else 4):
        yield Row(
            f"CPU at 100 Hz, {title}", figures, "%", most_of_old=0.5 if "0.4.3" in figures else None
        )


def regions(bench):
    plain, apart = ("none", "profile_context"), ("none", f"profile_context {_APART_S}")
    cases = {
        "`stormlog.phase`": [("none", "phase"), plain],
        "`stormlog.phase`, with PyTorch": [("torch", "phase"), plain],
        "`profile_context`, CPU": [plain] * 2,
        "`profile_context`, TensorFlow": [("tensorflow", "profile_context")] * 2,
        "`profile_context`, JAX": [("jax", "profile_context")] * 2,
        "tracker's `phase`": [("none", "tracker_phase"), plain],
        "`stormlog.phase`, far from another": [("none", f"phase {_APART_S}"), apart],
        "`profile_context`, CPU, far from another": [apart] * 2,
        "such region's system calls alone": [("none", "least_region")],
    }
    for title, figures in _compare(bench, cases, 3 if bench.quick else 7):
        yield Row(f"One {title}", figures, " µs", most_of_old=0.2 if "0.4.3" in figures else None)


def step(bench):
    for title, figures in _compare(bench, {"`stormlog.step()`": [("none", "step")]}, 5):
        yield Row(title, figures, " µs", 2)
