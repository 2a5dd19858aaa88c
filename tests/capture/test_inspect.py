"""`inspect` looks into one holder, and says what has changed since it last did."""

import collections
import functools
import gc
import json
import pickle
import re
import sys
import types
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from censuses import with_no_copy

import stormlog
from stormlog._capture import inspection
from stormlog._census import inside, last_looks
from stormlog._plugins.discovery import discover
from support import MIB, STORMLOG, cli, write_job

pytestmark = pytest.mark.usefixtures("without_the_other_tests")
PLUGINS = functools.cache(discover)


@pytest.fixture(autouse=True)
def first_look(monkeypatch):
    monkeypatch.setattr(last_looks, "_looks", {})
    monkeypatch.setattr(inspection, "discover", PLUGINS)


def look(name, **options):
    holder = stormlog.inspect(name, **options).holder
    listed = sum(child.bytes for child in holder.children)
    assert listed + holder.other_bytes + holder.own_bytes == holder.bytes
    assert min(holder.other_bytes, holder.own_bytes) >= 0
    assert sum(each.bytes for each in holder.types) == listed + holder.other_bytes
    return holder


def path(member):
    return member.name.partition(" in ")[0]


def mebibytes(holder):
    return {path(child): round(child.bytes / MIB) for child in holder.children}


def changed(inventory):
    rows = [(path(c), c.kind, round(c.bytes / MIB)) for c in inventory.changes[0].largest]
    return [row for row in rows if row[2]]


def block(count=1):
    return np.zeros(count * MIB, "u1")


def test_children_come_by_size_and_what_they_share_counts_once():
    weights = np.zeros((1024, 1024), "float32")
    job = types.SimpleNamespace(logs=[block(), block()], weights=weights, row=weights[0])
    job.tied, job.itself = weights, job
    holder = look("job")
    assert list(mebibytes(holder).items())[:2] == [("job.weights", 4), ("job.logs", 2)]
    assert round(holder.bytes / MIB) == 6
    children = {path(child): child for child in holder.children}
    assert (children["job.weights"].shape, children["job.weights"].dtype) == (
        (1024, 1024),
        "float32",
    )
    assert (children["job.logs"].type, children["job.logs"].items) == ("list", 2)
    assert children["job.tied"].bytes == children["job.itself"].bytes == 0
    assert children["job.tied"].same_as == children["job.weights"].name
    assert children["job.row"].array_bytes == 0
    # The variable `weights` keeps that much too.
    assert round(holder.shared_bytes / MIB) == 4
    assert "4.0 MiB pinned by a view" in str(stormlog.inspect("job.row"))


def test_an_item_that_knows_its_application_is_not_credited_with_it():
    app = types.SimpleNamespace(model=block(8))
    sessions = [{"app": app, "data": block()} for _ in range(2)]
    assert mebibytes(look("sessions")) == {"sessions[0]": 1, "sessions[1]": 1}
    assert len(sessions) == 2


def test_a_variable_below_the_children_counts_in_the_total_and_has_a_row():
    app = types.SimpleNamespace(state={"cache": {"inner": [[block(2)]], "own": block(4)}})
    cache = app.state["cache"]
    inner = cache["inner"][0]
    inventory = stormlog.inspect("app")
    assert round(inventory.holder.bytes / MIB) == 6
    assert re.search(
        r"4\.0 MiB +cache in .* that it leads to\n +2\.0 MiB +inner in .*\n.* app\.state",
        str(inventory),
    )
    inner.append(block())
    inventory = stormlog.inspect("app", top=1)
    assert re.search(r"3\.0 MiB +\(other variables that it leads to\)", str(inventory))
    assert changed(inventory) == [("inner", "grown", 1)]


def test_a_long_dict_has_its_largest_items_and_totals_by_type(monkeypatch):
    cache = {f"user-{n:06}": str(n) for n in range(3000)} | {n: [n] for n in range(1000)}
    cache["user-002000"] = block(3)
    holder = look("cache", top=2)
    assert (path(holder.children[0]), holder.other_children) == ("cache[#2000]", 3998)
    counts = {each.name: each.count for each in holder.types}
    assert counts == {"ndarray": 1, "str": 2999, "list": 1000}

    monkeypatch.setattr(inside, "_MOST_RANKED", 500)
    del cache[999]
    inventory = stormlog.inspect("cache")
    assert inventory.holder.types[0].bytes > 3 * MIB
    assert "Only the last 500 of its 3,999 children" in str(inventory)
    # Those that were not ranked this time are not gone.
    assert (inventory.changes[0].items, inventory.changes[0].totals) == (-1, ())


class Slotted:
    __slots__ = ("data",)


def test_every_child_that_is_printed_can_be_looked_into():
    def install(kept):
        return lambda: kept

    def waiting(buffer):
        yield

    slotted, cached = Slotted(), functools.lru_cache(lambda n: block())
    slotted.data = block()
    cached(1)
    odd = types.SimpleNamespace(**{"no name\x1b": block(), "nor this": block()})
    things = [
        *({(1, 2): block()}, {bytes(MIB)}, collections.deque([block()]), slotted, cached, odd),
        *(install(block()), waiting(block()), iter([block()]), np.array([bytes(MIB), 0], object)),
    ]
    del slotted, cached, odd
    waiting_names, leaves = [look("things").name], 0
    while waiting_names:
        holder = look(name := waiting_names.pop())
        assert holder.name == name
        assert holder.bytes >= MIB
        large = [child for child in holder.children if child.bytes >= MIB]
        leaves += not large
        waiting_names += (child.name for child in large)
    assert leaves == len(things) + 1


def test_names_are_taken_as_a_census_prints_them(monkeypatch):
    def install():
        kept = [block(2)]

        def hook():
            return kept

        return hook

    def recurse(depth):
        own = block(depth)
        return recurse(depth - 1) if depth > 1 else (look("own"), own)[0]

    hooks = [install()]
    layers = [types.SimpleNamespace(saved=[block(n)]) for n in (1, 3)]
    library = types.ModuleType("acme.store")
    library.__file__, library.pool = np.__file__, {"images": block(5)}
    monkeypatch.setitem(sys.modules, "acme.store", library)
    here = "test_names_are_taken_as_a_census_prints_them()"
    closure = f"kept in the closure of {here}.install().hook()"
    if sys.version_info < (3, 11):
        closure = "kept in the closure of hook()"
    assert round(look(closure).bytes / MIB) == 2 * len(hooks)
    assert mebibytes(look(f"layers[*].saved in {here}")) == {
        "layers[1].saved": 3,
        "layers[0].saved": 1,
    }
    assert path(look("layers[-1]")) == f"layers[{len(layers) - 1}]"
    assert look('acme.store.pool["images"]').name == "acme.store.pool['images']"
    twice = recurse(2)
    assert [child.name[-3:] for child in twice.children] == ["(1)", "(2)"]


def test_a_frame_has_its_columns_and_index():
    rows = MIB // 8
    frame = pd.DataFrame({"price": np.ones(rows), "Unit Cost": np.ones(rows)})
    frame["notes"] = pd.Series([bytes(MIB), bytes(2 * MIB)] + [None] * (rows - 2), dtype=object)
    frame["kind"] = pd.Categorical.from_codes(np.zeros(rows, "i1"), ["a"])
    frame["me@example.com"] = frame["price"]
    frame.index = np.arange(rows) ** 2
    # Before pandas 3, the assignment made a copy.
    is_shared = np.shares_memory(frame.iloc[:, 0].to_numpy(), frame.iloc[:, 4].to_numpy())
    holder = look("frame")
    assert holder.shape == (rows, 5)
    assert mebibytes(holder) == {
        "frame['notes']": 4,
        "frame['price']": 1,
        "frame['Unit Cost']": 1,
        "frame.index": 1,
        "frame['kind']": 0,
        "frame[#4]": 0 if is_shared else 1,
    }
    assert holder.own_bytes < MIB / 8
    assert (holder.children[0].dtype, holder.children[0].shape) == ("object", (rows,))
    assert round(look("frame['price']").bytes / MIB) == 1
    head = frame.iloc[:2]
    assert list(mebibytes(look("head['notes']")).values()) == [2, 1]
    assert "(the DataFrame itself, and what it pins)" in str(stormlog.inspect("head"))
    assert len(head) == 2


def test_an_arrow_table_has_its_columns_even_if_they_lie_in_one_buffer():
    table = pa.table({"small": np.ones(MIB, "i1"), "large": np.ones(MIB, "i4")})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write(table)
    streamed = pa.ipc.open_stream(sink.getvalue()).read_all()
    for name in ("table", "streamed"):
        assert mebibytes(look(name)) == {f"{name}['large']": 4, f"{name}['small']": 1}
    assert look("streamed['large']").dtype == str(streamed["large"].type)


def test_a_second_look_says_what_has_changed():
    store = {"image": [block()], "mask": [block(), block(2)], "label": block(4), "loss": block()}
    assert stormlog.inspect("store").changes == ()
    store["image"].append(block(3))
    store["mask"].pop()
    del store["label"]
    store["logits"] = block(5)
    inventory = stormlog.inspect("store")
    (changes,) = inventory.changes
    assert [(path(each), each.kind, round(each.bytes / MIB)) for each in changes.largest] == [
        ("store['logits']", "new", 5),
        ("store['label']", "gone", -4),
        ("store['image']", "grown", 3),
        ("store['mask']", "shrunk", -2),
    ]
    assert changes.ago_s > 0
    assert re.search(r"Since the last look, .* ago: \+2\.0 MiB\n +\+5\.0 MiB", str(inventory))
    assert stormlog.inspect("store").changes[0].largest == ()


def test_keys_are_followed_by_value_and_never_by_address_or_position():
    store = {("a", 1): block(6), (-1, 0): block(), (-2, 0): block(), -1: block(), -2: block()}
    store |= {"k": block(), b"k": block(), Slotted(): block(7)}
    stormlog.inspect("store")
    del store["a", 1]
    store[-1, 0], store[-1], store["k"] = block(5), block(4), block(3)
    # The new key is likely to lie where the old one did.
    store.popitem()
    store[Slotted()] = block(8)
    store[tuple([-2, 0])] = store.pop((-2, 0))  # noqa: C409 - an equal key that is another object
    assert changed(stormlog.inspect("store")) == [
        ("store[was #0]", "gone", -6),
        ("store[#0]", "grown", 4),
        ("store[-1]", "grown", 3),
        ("store['k']", "grown", 2),
        ("store[*]", "grown", 1),
    ]


def test_what_is_kept_for_that_is_bounded_and_none_of_the_jobs(monkeypatch):
    monkeypatch.setattr(last_looks, "_MOST_LOOKS", 2)
    arrays = [block(), block(), block()]
    alive = weakref.ref(arrays[0])
    gc.disable()
    try:
        with with_no_copy():
            for name in ("arrays[1]", "arrays[2]", "arrays[0]", "arrays"):
                assert look(name).bytes >= MIB
        arrays.clear()
        assert alive() is None
    finally:
        gc.enable()
    assert len(last_looks._looks) == 2


def test_none_of_the_jobs_code_runs():
    calls = []

    class Touchy(dict):
        def called(self, *arguments):
            calls.append(arguments)
            return 1

        __repr__ = __hash__ = __eq__ = __len__ = __iter__ = __getitem__ = __getattr__ = called
        size = property(called)

    class Frame(pd.DataFrame):
        columns = shape = dtypes = index = property(Touchy.called)

    touchy = Touchy(frame=Frame({"price": np.ones(MIB // 8)}))
    dict.__setitem__(touchy, Touchy(), block())
    calls.clear()
    # In a copy, a call would leave no trace here.
    with with_no_copy():
        assert list(mebibytes(look("touchy")).values()) == [1, 1]
        assert mebibytes(look("touchy['frame']"))["touchy['frame']['price']"] == 1
        for name in ("touchy.size", "touchy[1]", "calls.append(1)", "[calls.append(1)]"):
            with pytest.raises(stormlog.StormlogError, match="Cannot find"):
                stormlog.inspect(name)
    assert calls == []


def test_keys_that_may_be_secrets_or_escapes_are_not_shown():
    keys = ["".join(parts) for parts in (("sk-live-", "4eC39Hq"), ("\x1b[2J", "<b>"))]
    tokens = {key: block() for key in keys}
    inventory = stormlog.inspect("tokens")
    assert set(mebibytes(inventory.holder)) == {"tokens[#0]", "tokens[#1]"}
    shown = str(inventory) + inventory._repr_html_() + json.dumps(inventory.to_dict())
    with pytest.raises(stormlog.StormlogError) as error:
        stormlog.inspect("tokens['sk-live-\x1b']")
    assert not re.search("4eC39Hq|\x1b|<b>", shown + str(error.value))
    assert look(f"tokens[{keys[0]!r}]").bytes > len(tokens) // 2 * MIB


class Restored:
    def __init__(self):
        self.heat2map = block()

    def __setstate__(self, state):
        vars(self).update(state)


def test_attributes_that_may_be_secrets_are_neither_shown_nor_recorded(tmp_path):
    tokens = ["ghp_" + "9f3b07c1e2" * 3, "AKIA" + "IOSFODNN7EXAMPLE", "sk_" + "abcdefghijklmnop"]
    tokens.append("hf_" + "QxWmTplKzrVbnYsdHgfJckLwqPzxNmvBtr")
    word = b"swordfish".decode()
    bag = types.SimpleNamespace(**{word: block(2)}, word2idx=block())
    for token in tokens:
        setattr(bag, token, block(3))
    restored = pickle.loads(pickle.dumps(Restored()))
    with stormlog.record(tmp_path / "run"):
        shown = str(stormlog.inspect())
    stored = "".join(file.read_text() for file in tmp_path.rglob("*.jsonl"))
    assert "bag.<hidden>" in stored
    with pytest.raises(stormlog.StormlogError, match=r"bag\.word2idx") as error:
        stormlog.inspect("bag.zzz")
    shown += stored + str(error.value) + str(stormlog.inspect("bag"))
    assert not re.search("|".join([word, *tokens]), shown)
    assert round(look(f"bag.{word}").bytes / MIB) == 2
    assert mebibytes(look("restored")) == {"restored.heat2map": restored.heat2map.size // MIB}
    delattr(bag, word)
    assert changed(stormlog.inspect("bag")) == [("bag.<was hidden>", "gone", -2)]


def test_columns_that_are_named_after_cells_are_shown_as_keys_are():
    log = pd.DataFrame({"Customer Name": ["Alice Johnson", "Bob Stone"], "fare_amount": [2.5, 3]})
    log["sk_live_abcdefghijklmnop"] = 7
    frames = [
        log,
        pd.get_dummies(log["Customer Name"]),
        pd.get_dummies(log, dtype=float),
        log.pivot(columns="Customer Name", values="fare_amount").reset_index(),
    ]
    shown = "".join(str(stormlog.inspect(f"frames[{at}]")) for at in range(len(frames)))
    assert not re.search("Alice|Bob|sk_live", shown)
    for name in ("frames[0]['Customer Name']", "frames[2]['fare_amount']", "frames[3][#2]"):
        assert name in shown
    assert look("frames[1]['Bob Stone']").dtype == str(frames[1].dtypes.iloc[1])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("trainer.histroy", r"has no \.histroy\. The nearest names are: trainer\.history in "),
        ("trianer.history", r"no variable is named trianer\.history\. .*: trainer in "),
        ("trainer.history[7]", r"has no \[7\], since it has 1 item\. .*: trainer\.history\[0\] "),
        ("trainer in elsewhere()", "no variable is named"),
        ("", "by its name"),
        ([], "by its name"),
    ],
)
def test_an_unknown_name_gets_a_clear_error(name, said):
    trainer = types.SimpleNamespace(history=[1], model=None)
    with pytest.raises(stormlog.StormlogError, match=said):
        stormlog.inspect(name)
    assert trainer.history == [1]


def test_the_command_looks_into_a_running_job_and_compares(tmp_path, start):
    source = """
        import os, sys
        def main():
            history, old = [bytearray(2**22)], bytearray(2**23)
            print(os.getpid(), flush=True)
            sys.stdin.readline()
            history.append(bytearray(2**24))
            del old
            print(os.getpid(), flush=True)
            sys.stdin.readline()
        main()
        """
    write_job(tmp_path, source)
    job = start(STORMLOG, "run", "job.py")
    pid = int(job.stdout.readline())
    assert "Since" not in cli("inspect", pid, cwd=tmp_path).stdout
    first = cli("inspect", pid, "history in main()", cwd=tmp_path).stdout
    assert re.search(r"4\.0 MiB +history\[0\] in main\(\) +bytearray", first)
    print(file=job.stdin, flush=True)
    assert int(job.stdout.readline()) == pid
    whole = cli("inspect", pid, cwd=tmp_path).stdout
    assert re.search(r"\+16\.0 MiB +history in main\(\) +grown\n +-8\.0 MiB +old .* gone", whole)
    (answer,) = json.loads(cli("inspect", pid, "history", "--format", "json", cwd=tmp_path).stdout)
    assert answer["holder"]["items"] == 2
    (change,) = answer["changes"][0]["largest"]
    assert (change["name"], change["kind"]) == ("history[1] in main()", "new")
    unknown = cli("inspect", pid, "histroy", cwd=tmp_path)
    assert (unknown.returncode, unknown.stdout) == (2, "")
    assert "history in main()" in unknown.stderr
    job.communicate()
    assert job.returncode == 0
