"""What pandas, Arrow and Pillow objects hold is sized as arrays are."""

import io

import numpy as np
import pytest
from censuses import Censuses, allocated

from stormlog._analysis.advice import Advisor
from stormlog._analysis.leak.holders import of_gain
from stormlog._census import naming
from support import MIB

pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
Image = pytest.importorskip("PIL.Image")

ROWS = 2**14


@pytest.fixture
def size_of(monkeypatch):
    """A global's name is shorter than any of the test's own."""

    def measure(*things):
        for index, thing in enumerate(things):
            monkeypatch.setitem(globals(), f"thing{index}", thing)
        names = {f"{__name__}.thing{index}" for index in range(len(things))}
        nodes = Censuses().take().nodes[1:]
        return sum(h.bytes for node in nodes if (h := naming.holder(node, "host")).name in names)

    return measure


def texts():
    return [f"{index:060d}" for index in range(ROWS)]


def test_arrow_counts_each_buffer_once_however_it_is_sliced_and_shared(size_of):
    table = pa.table({"text": texts(), "number": pa.array(range(ROWS))})
    forms = [table.slice(10, 5), table["text"], *table.to_batches(), table["number"].to_numpy()]
    assert size_of(table, *forms) == pytest.approx(table.get_total_buffer_size(), rel=0.01)


def test_arrows_dictionary_counts_too(size_of):
    assert size_of(pa.array(texts()).dictionary_encode()) == pytest.approx(68 * ROWS, rel=0.01)


def test_an_arrow_file_that_is_only_mapped_is_not_held(size_of, tmp_path):
    table, path = pa.table({"text": texts()}), str(tmp_path / "data.arrow")
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    del table
    tables = [pa.ipc.open_file(opened(path)).read_all() for opened in (pa.memory_map, pa.OSFile)]
    assert size_of(*tables) == pytest.approx(MIB, rel=0.01)


@pytest.mark.parametrize("dtype", ["string[pyarrow]", object])
def test_a_frame_counts_its_numbers_and_its_strings(size_of, dtype):
    frame = pd.DataFrame({"text": pd.Series(texts(), dtype=dtype), "number": np.ones(ROWS)})
    each = 8 + (allocated(texts()[0]) if dtype is object else 60)
    assert size_of(frame, frame["text"]) == pytest.approx(ROWS * (each + 8), rel=0.02)


@pytest.mark.parametrize(("mode", "pixel_bytes"), [("L", 1), ("I;16", 2), ("RGB", 4)])
def test_an_image_counts_its_pixels(size_of, mode, pixel_bytes):
    assert size_of(Image.new(mode, (1024, 1024))) == pytest.approx(pixel_bytes * MIB, rel=0.01)


def test_an_image_that_is_not_yet_decoded_has_no_pixels(size_of, tmp_path):
    Image.new("RGB", (1024, 1024)).save(tmp_path / "black.png")
    with Image.open(tmp_path / "black.png") as image:
        # Its open file has a buffer, of 128 KiB from Python 3.14.
        expected = MIB + io.DEFAULT_BUFFER_SIZE
        assert size_of(image, bytes(MIB)) == pytest.approx(expected, rel=0.05)


def test_a_frame_that_is_extended_at_each_step_is_the_holder_and_gets_fitting_advice():
    log, frames, censuses = {"frame": pd.DataFrame({"text": texts()})}, [], Censuses()

    def step():
        log["frame"] = pd.concat([log["frame"], pd.DataFrame({"text": texts()})])
        frames.append(pd.DataFrame({"number": np.ones(ROWS)}))

    first, second = censuses.gains(step, steps=1)[:2]
    assert first.holder.name.startswith("log['frame'] in ")
    assert censuses.line(step).startswith('log["frame"] = pd.concat(')
    assert second.holder.name.startswith("frames in ")
    assert "loss" not in of_gain(second).advice


def test_the_heads_of_frames_are_views_and_the_advice_frees_them():
    heads, taken = [], []

    def step():
        frame = pd.DataFrame({"text": pd.Series(texts(), dtype="string[pyarrow]")})
        heads.append(frame.head(5).copy())
        taken.append(frame.take(range(5)))

    first, *rest = Censuses().gains(step, steps=1)
    explanation = of_gain(first)
    assert (explanation.holder.split()[0], explanation.cause) == ("heads", "view")
    assert ".take()" in explanation.full_advice(Advisor())
    assert all(gain.bytes < first.bytes / 20 for gain in rest)
