"""Whatever keeps the memory is named as its author would write it, with the line that feeds it."""

import collections
import functools
import gc
import io
import queue
import sys
import threading
import time
import tracemalloc
import types

import attrs
import numpy as np
import pytest
from censuses import Censuses, allocated, held, small_heap

from stormlog._census.compare import Comparison
from stormlog._census.naming import spell
from stormlog._census.rises import Rise
from stormlog._census.search import Searcher
from support import MIB

BLOCK = 2**18


@pytest.fixture(scope="module", autouse=True)
def quick_censuses():
    with small_heap():
        yield


def block():
    return np.ones(BLOCK, "u1")


def program(tmp_path, monkeypatch, source):
    """Load `source` as the user's main module, and return its `step`."""
    path = tmp_path / "program.py"
    path.write_text(source)
    module = types.ModuleType("__mp_main__")
    vars(module).update(__file__=str(path), block=block, np=np)
    vars(module).update(collections=collections, functools=functools, queue=queue, sys=sys)
    vars(module).update(threading=threading)
    monkeypatch.setitem(sys.modules, "__mp_main__", module)
    exec(compile(source, str(path), "exec"), vars(module))
    return module.step


def scope(qualified):
    """Code objects know their class or enclosing function from Python 3.11 on."""
    return qualified if sys.version_info >= (3, 11) else qualified.rpartition(".")[2]


HOLDERS = {
    "history": """
history = []
def step():
    batch = block()
    history.append(batch)  # grows
    batch.sum()
""",
    "trainer.logs['images']": """
class Trainer:
    def __init__(self):
        self.weights = np.ones(2**26, "u1")
        self.logs = {"loss": [], "images": []}
trainer = Trainer()
def step():
    trainer.logs["loss"].append(0.5)
    trainer.logs["images"].append(block())  # grows
""",
    "meter._values": """
class Meter:
    __slots__ = ("_values",)
meter = Meter()
meter._values = collections.deque()
def step():
    meter._values.appendleft(block())  # grows
""",
    "Registry.known": """
class Registry:
    known = {}
def step():
    Registry.known[object()] = block()  # grows
""",
    f"kept in the closure of {scope('make().step()')}": """
def make():
    kept = []
    def step():
        kept.append(block())  # grows
    return step
step = make()
""",
    "memo, a default argument of step()": """
def step(memo=[]):
    memo.append(block())  # grows
""",
    "seen in batches()": """
def batches():
    seen = []
    while True:
        seen.append(block())  # grows
        yield
stream = batches()
def step():
    next(stream)
""",
    "everything in batches()": """
def batches():
    everything = block()
    while True:
        everything = np.concatenate([everything, block()])  # grows
        yield
stream = batches()
def step():
    next(stream)
""",
    "load": """
@functools.cache
def load(key):
    return block()
def step():
    load(object())  # grows
""",
    "results.queue": """
results = queue.Queue()
def step():
    results.put(block())  # grows
""",
    "hooks[0].__self__.outputs": """
class Hook:
    def __init__(self):
        self.outputs = []
    def save(self):
        self.outputs.append(block())  # grows
hooks = [Hook().save]
def step():
    for hook in hooks:
        hook()
""",
    "errors": """
errors = []
def fail():
    batch = block()
    raise ValueError(batch.shape)
def step():
    try:
        fail()
    except ValueError as error:
        errors.append(error)  # grows
""",
    "layers[*].saved": """
class Layer:
    def __init__(self):
        self.saved = []
layers = [Layer() for _ in range(6)]
def step():
    for layer in layers:
        layer.saved.append(block())  # grows
""",
    "everything": """
everything = block()
def step():
    global everything
    everything = np.concatenate([everything, block()])  # grows
""",
    "last": """
class Link:
    def __init__(self, previous):
        self.previous, self.data = previous, block()
last = None
def step():
    global last
    last = Link(last)  # grows
""",
    "state.history": """
State = collections.namedtuple("State", "weights history")
state = State(block(), ())
def step():
    global state
    state = State(block(), (*state.history, block()))  # grows
""",
    "rows": """
rows = [f"{index:0100d}" for index in range(50_000)]
def step():
    rows.extend([f"{index:0100d}" for index in range(2_000)])  # grows
""",
    "by_class": """
by_class = {label: [] for label in range(1000)}
def step():
    for kept in by_class.values(): kept.append(bytes(300))  # grows
""",
    "log": """
log = bytearray()
def step():
    log.extend(bytes(2**20))  # grows
""",
    "text": """
text = "." * 2**20
def step():
    global text
    text += "." * 2**20  # grows
""",
    "store.everything": """
class Store:
    def __init__(self):
        self.name, self.everything = "store", block()
store = Store()
def step():
    store.everything = np.concatenate([store.everything, block()])  # grows
""",
    "vectors": """
vectors = [np.ones(384).tolist() for _ in range(300)]
def step():
    vectors.extend([{"vector": np.ones(384).tolist()} for _ in range(20)])  # grows
""",
    "Out": """
_oh = Out = {}
def step():
    Out[len(Out)] = globals()[f"_{len(Out)}"] = globals()["_"] = block()  # grows
""",
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_holder_and_its_line_are_named(name, tmp_path, monkeypatch):
    step, censuses = program(tmp_path, monkeypatch, HOLDERS[name]), Censuses()
    assert censuses.gains(step)[0].holder.name == name
    assert censuses.line(step).endswith("# grows")


@pytest.mark.parametrize(
    "definition",
    [
        'State = collections.namedtuple("State", "history")',
        'State = __import__("dataclasses").make_dataclass("State", ["history"], frozen=True)',
    ],
)
def test_a_rebuilt_state_has_its_line_though_it_seemed_to_last(definition, tmp_path, monkeypatch):
    source = f"""{definition}
state = State(())
def step():
    global state
    state = State((*state.history, block()))  # grows
"""
    step, censuses = program(tmp_path, monkeypatch, source), Censuses()
    assert censuses.gains(step)[0].holder.name == "state.history"
    # As when the allocator gives it the same address at each census.
    censuses.comparison.is_lasting = lambda node: node.type == "State"
    assert censuses.line(step).endswith("# grows")


def test_a_thread_for_each_request_gets_its_own_line():
    seen, censuses, usual = [], Censuses(), dict(vars(threading.Thread))

    def handle():
        seen.append(block())

    def step():
        thread = threading.Thread(target=handle)
        thread.start()
        thread.join()

    censuses.gains(step)
    assert censuses.line(step) == "seen.append(block())"
    assert vars(threading.Thread) == usual


def test_a_local_of_another_thread_is_named():
    asks, done = queue.SimpleQueue(), queue.SimpleQueue()

    def work():
        backlog = []
        while asks.get():
            backlog.append(block())
            done.put(True)

    def step():
        asks.put(True)
        done.get()

    thread, censuses = threading.Thread(target=work), Censuses()
    thread.start()
    try:
        assert censuses.gains(step)[0].holder.name.startswith("backlog in ")
        assert censuses.line(step) == "backlog.append(block())"
    finally:
        asks.put(False)
        thread.join()


def test_a_generator_that_only_a_loop_holds_is_found():
    def batches():
        seen = []
        for _ in range(4):
            seen += [block(), block()]
            yield

    censuses = Censuses(wide=True)
    for _ in batches():
        censuses.take()
    assert censuses.groups()[0].name.startswith("seen in ")


def test_a_global_of_a_library_is_found(monkeypatch):
    monkeypatch.setattr(queue, "everything_put", [], raising=False)
    censuses = Censuses(wide=True)
    censuses.gains(lambda: queue.everything_put.append(block()), steps=10)
    identity = censuses.groups()[0].node.identity
    assert (
        spell(censuses.surveyor.path_in_libraries(time.sleep, identity)) == "queue.everything_put"
    )
    assert "everything_put.append" in censuses.line(lambda: queue.everything_put.append(block()))


class Batch:
    def __init__(self):
        self.pixels, self.me = block(), (self,)


def test_garbage_in_cycles_is_found_and_left_uncollected():
    gc.collect()
    gc.disable()
    try:
        censuses = Censuses(wide=True)
        holder = censuses.gains(Batch)[0].holder
        assert (holder.garbage, holder.item_type, holder.items) == (True, "Batch", 16)
        assert holder.array_bytes == 16 * BLOCK
        assert sum(type(obj) is Batch for obj in gc.get_objects()) == 16
    finally:
        gc.enable()


def test_a_cycle_that_is_still_in_use_is_no_garbage():
    batches = []
    holder = Censuses(wide=True).gains(lambda: batches.append(Batch()))[0].holder
    assert holder.name.startswith("batches in ")
    assert not holder.garbage


def test_temporaries_and_full_buffers_are_not_blamed():
    ring, scratch, sizes = collections.deque(maxlen=4), {}, iter([3, 9, 2, 12] * 4)

    def step():
        ring.append(block())
        scratch["batch"] = np.ones(next(sizes) * BLOCK, "u1")

    for _ in range(4):
        ring.append(block())
    gains = Censuses().gains(step, steps=1, censuses=5)
    assert [gain.holder.name for gain in gains if gain.bytes > BLOCK / 2] == []


def test_views_and_aliases_count_once():
    whole = np.ones((64, MIB // 64), "u1")
    rows = [*whole, whole.T, memoryview(whole), np.asarray(memoryview(whole))]
    del whole
    holder = held("rows in test_views_and_aliases_count_once()")
    assert (holder.array_bytes, holder.arrays) == (MIB, len(rows))


def test_a_view_is_charged_with_all_that_it_pins():
    firsts = [np.ones((512, 512), "u1")[0] for _ in range(8)]
    holder = held("firsts in test_a_view_is_charged_with_all_that_it_pins()")
    assert (holder.visible_bytes, holder.array_bytes) == (512 * len(firsts), 8 * 512 * 512)


def test_overlapping_windows_count_as_the_memory_beneath_them():
    windows = [np.lib.stride_tricks.sliding_window_view(np.ones(MIB, "u1"), 1000)]
    holder = held("windows in test_overlapping_windows_count_as_the_memory_beneath_them()")
    assert (holder.array_bytes, holder.arrays) == (MIB, len(windows))


def test_a_mapped_file_is_not_counted_as_held(tmp_path):
    data = {"mapped": np.memmap(tmp_path / "rows", "u1", "w+", shape=8 * MIB), "read": block()}
    holder = held("data in test_a_mapped_file_is_not_counted_as_held()")
    assert holder.array_bytes == data["read"].nbytes


def test_a_long_container_is_measured_in_full():
    records = [{f"{index:0100d}": [index + 0.5]} for index in range(200_000)]
    holder = held("records in test_a_long_container_is_measured_in_full()")
    ((key, value),) = records[0].items()
    each = allocated(records[0], key, value, value[0])
    assert (holder.items, holder.partial) == (len(records), False)
    assert holder.bytes == allocated(records) + len(records) * each


def test_what_lies_beyond_the_names_is_still_measured_once():
    shared = block()
    forest = [[[[shared, bytes(300)] for _ in range(40)] for _ in range(40)] for _ in range(40)]
    forest[-1][-1][-1].append(block())
    del shared
    holder = held("forest in test_what_lies_beyond_the_names_is_still_measured_once()")
    lists = [forest, *forest, *(row for tree in forest for row in tree)]
    lists += [leaf for tree in forest for row in tree for leaf in row]
    plain = allocated(*lists) + 40**3 * allocated(bytes(300))
    assert (holder.array_bytes, holder.partial) == (2 * BLOCK, False)
    assert holder.bytes == pytest.approx(plain + 2 * BLOCK, abs=1024)


def test_instances_are_sized_as_pythons_allocator_sees_them():
    class Event:
        def __init__(self):
            self.kind = self.level = self.source = self.region = self.user = self.tag = None

    tracemalloc.start()
    events = [Event() for _ in range(50_000)]
    traced, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    holder = held("events in test_instances_are_sized_as_pythons_allocator_sees_them()")
    assert (holder.items, holder.bytes) == (len(events), pytest.approx(traced, rel=0.2))


def test_bytes_count_once_and_whole_through_any_view():
    both = [(raw := bytes(BLOCK), np.frombuffer(raw, "u1"), memoryview(raw)) for _ in range(300)]
    del raw
    headers = [np.frombuffer(bytearray(BLOCK), "u1", count=4) for _ in range(300)]
    for name, kept in (("both", both), ("headers", headers)):
        holder = held(f"{name} in test_bytes_count_once_and_whole_through_any_view()")
        assert holder.bytes == pytest.approx(len(kept) * BLOCK, rel=0.02)
    assert holder.visible_bytes == 4 * len(headers)


def test_text_that_piles_up_in_a_stringio_gets_its_holder_and_line():
    log, censuses = io.StringIO(), Censuses()

    def step():
        log.write("x" * BLOCK)

    gain = censuses.gains(step)[0]
    assert (gain.holder.type, gain.bytes) == ("StringIO", 12 * BLOCK)
    assert censuses.line(step) == 'log.write("x" * BLOCK)'


def test_a_file_in_memory_counts_once_and_through_its_wrapper():
    files = [io.BytesIO(), io.TextIOWrapper(io.BytesIO(), write_through=True)]
    files[0].write(bytes(MIB))
    files[1].write("x" * 4 * MIB)
    holder = held("files in test_a_file_in_memory_counts_once_and_through_its_wrapper()")
    assert holder.bytes == pytest.approx(5 * MIB, rel=0.1)


def test_a_large_new_container_gets_a_second_look_but_no_third():
    searcher, kept, curious = Searcher(Censuses().surveyor, time.sleep, lambda event: None), {}, []
    for name in ("first", "last", "final"):
        kept.setdefault(name, []).extend(block() for _ in range(40))
        searcher.advance({"host": Rise(bytes_per_s=MIB / 100)}, interval_s=0)
        curious.append(searcher.is_curious)
    assert curious == [False, True, False]


def test_a_leak_that_outruns_the_start_up_before_it_is_found_without_widening():
    searches, kept = [], []
    searcher = Searcher(Censuses().surveyor, time.sleep, searches.append)
    for _ in range(3):
        kept.extend(block() for _ in range(40))
        rise = Rise(bytes_per_s=1000, recent_per_s=1000 * MIB)
        snapshot = searcher.advance({"host": rise}, interval_s=0)
        assert snapshot.lengths is None
    assert searches[-1].gains[0].holder.name.startswith("kept in ")


def test_a_search_that_is_given_earlier_censuses_answers_at_its_first():
    searches, earlier, surveyor, total = [], [], Censuses().surveyor, np.ones(0)
    for _ in range(3):
        earlier.append(surveyor.take(time.sleep))
        total = np.concatenate([total, np.ones(BLOCK)])
    searcher = Searcher(surveyor, time.sleep, searches.append, earlier)
    searcher.advance({"host": Rise(bytes_per_s=1000 * MIB, is_tentative=True)}, interval_s=0)
    assert "total in test_a_search" in " ".join(g.holder.name for g in searches[0].gains)


def test_what_stopped_growing_before_a_leak_began_is_not_reported_beside_it():
    searches, loaded, kept = [], [], []
    searcher = Searcher(Censuses().surveyor, time.sleep, searches.append)
    add = searcher.comparison.add
    for time_s, growing in ((0, [loaded]), (10, [loaded]), (20, [loaded, kept]), (21, [kept])):
        for each in growing:
            each.extend(block() for _ in range(20))
        searcher.comparison.add = lambda new, now=time_s: add(attrs.evolve(new, time_s=now))
        searcher.advance(
            {"host": Rise(bytes_per_s=MIB / 2 if time_s < 21 else 2 * MIB)}, interval_s=0
        )
    assert [gain.holder.name.split()[0] for gain in searches[-1].gains] == ["kept"]


def test_two_censuses_in_quick_succession_do_not_clear_a_container():
    kept, comparison, surveyor = [block()], Comparison(), Censuses().surveyor
    for time_s, count in ((0.0, 0), (0.1, 0), (5.0, 50)):
        kept.extend(block() for _ in range(count))
        comparison.add(attrs.evolve(surveyor.take(time.sleep), time_s=time_s))
    assert id(kept) in [s.node.identity for s in comparison.suspects("host") if s.is_confirmed]


def test_the_items_of_an_array_of_objects_count_once():
    texts = np.array([f"{index:01000d}" for index in range(1000)], dtype=object)
    columns, least = [texts, texts[:10], texts[::2]], 1000 * allocated(texts[0])
    del texts
    holder = held("columns in test_the_items_of_an_array_of_objects_count_once()")
    assert holder.bytes == pytest.approx(least + columns[0].nbytes, abs=1024)


def test_a_list_that_a_comprehension_is_building_is_found():
    censuses = Censuses(wide=True)

    def decode(index):
        if index % 10 == 0:
            censuses.take()
        return block()

    kept = [decode(index) for index in range(51)]
    gain = (group := censuses.groups()[0]).gain("host", group.span_s)
    assert (group.node.identity, gain.holder.name, gain.holder.items) == (id(kept), None, 50)


def test_a_callbacks_holder_gets_its_line_although_the_call_is_over():
    class Callback:
        def __init__(self):
            self.kept = []

        def on_step(self, then=lambda: None):
            self.kept.append(block())
            then()

    # Only native code holds it between the calls, as only a library does a trainer's callback.
    sys.set_asyncgen_hooks(finalizer=Callback().on_step)
    censuses = Censuses()
    try:
        for _ in range(4):
            sys.get_asyncgen_hooks().finalizer(then=censuses.take)
        assert censuses.groups()[0].gain("host", 1).holder.name.startswith("self.kept in ")
        line = censuses.line(lambda: sys.get_asyncgen_hooks().finalizer())
    finally:
        sys.set_asyncgen_hooks(finalizer=None)
    assert line == "self.kept.append(block())"
