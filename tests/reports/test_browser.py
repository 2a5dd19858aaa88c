"""The page in real Chromium."""

import shutil
from contextlib import contextmanager

import attrs
import numpy as np
import pytest
from analysis.ledger.scenes import Framework, record
from reports.recordings import GIB, HOSTILE, HOSTILE_SHOWN, SOURCE, cluster, on_host, peak_oom

import stormlog

playwright = pytest.importorskip("playwright.sync_api")

PATIENCE_MS = 180_000
DRAWN = "[...document.querySelectorAll('.chart')].every((p) => p.data || p.closest('details'))"
RANGES = "[...document.querySelectorAll('.chart')].map((plot) => plot.layout.xaxis.range)"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=["--disable-background-networking"], timeout=PATIENCE_MS
        )


@contextmanager
def opened(browser, recording, folder, **options):
    """Also checks that the page reports no error and asks for nothing but itself."""
    file, troubles = folder / "report.html", []
    stormlog.export(recording, file, to="html")
    with browser.new_page(offline=True, **options) as page:
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: troubles.append(request.url))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.goto(file.as_uri())
        if options.get("java_script_enabled", True):
            page.wait_for_function(DRAWN)
        yield page
    assert [each for each in troubles if not str(each).startswith("data:")] == [file.as_uri()]


@pytest.fixture(scope="module")
def page(browser, oom, tmp_path_factory):
    with opened(browser, oom, tmp_path_factory.mktemp("page")) as page:
        yield page


def test_the_verdict_is_on_the_first_screen_above_the_charts(page):
    source, chart = page.locator(".source").first, page.locator(".chart").first
    assert source.inner_text() == SOURCE
    assert source.bounding_box()["y"] < min(400, chart.bounding_box()["y"])


def test_the_page_loads_no_kind_of_chart_that_it_does_not_draw(page):
    assert page.evaluate("Object.keys(Plotly.PlotSchema.get().traces)") == ["scatter"]


def test_only_a_change_of_width_redraws_the_charts(page):
    plot, size = page.locator(".chart").first, page.viewport_size
    plot.evaluate("(plot) => { plot.data.isOld = true }")
    page.evaluate("dispatchEvent(new Event('resize'))")
    assert plot.evaluate("(plot) => plot.data.isOld")
    widths = "[...document.querySelectorAll('.chart')].map((plot) => plot.layout.width)"
    for width, wanted in ((900, "width < 900"), (size["width"], "width > 900")):
        page.set_viewport_size(size | {"width": width})
        page.wait_for_function(f"{widths}.every((width) => {wanted})")


def test_the_timeline_draws_the_ledger_and_what_happened(page):
    plot = page.locator(".chart").first
    assert set(plot.locator(".annotation-text").all_text_contents()) >= {
        "limit 16.0 GiB",
        "out of memory",
        "peak 13.8 GiB",
        "1 compilation",
        "train > forward",
    }
    names = plot.evaluate("(plot) => plot.data.map((trace) => trace.name)")
    assert {"live tensors", "fragmented", "other processes", "forecast"} <= set(names)
    plot.hover()
    assert "live tensors : 10." in plot.locator(".hoverlayer .legend").text_content()


def test_dragging_zooms_every_chart_and_reset_undoes_it(page):
    whole, plot = page.evaluate(RANGES), page.locator(".chart").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 100, steps=3)
    page.mouse.up()
    page.wait_for_function(f"{RANGES}.every(([start]) => start > 0)")
    gpu, host = page.evaluate(RANGES)
    assert gpu == host
    assert 10 < gpu[0] < gpu[1] < 45
    page.get_by_role("button", name="Reset").first.click()
    page.wait_for_function(f"{RANGES}.every(([start]) => start === 0)")
    assert page.evaluate(RANGES) == whole


def test_the_page_and_its_charts_follow_the_dark_setting(page):
    tick = "getComputedStyle(document.querySelector('.xtick text')).fill"
    ground = "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)"
    light_tick, light = page.evaluate(tick), page.evaluate(ground)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"{tick} !== '{light_tick}'")
    assert max(page.evaluate(ground)) < 50 < 200 < min(light)


def test_the_users_text_stays_text_and_fits_a_phone(browser, hostile, tmp_path):
    with opened(browser, hostile, tmp_path, viewport={"width": 360, "height": 740}) as page:
        assert page.locator("img, a, [onerror]").count() == 0
        assert page.locator("script").count() == 4
        assert f"held by {HOSTILE_SHOWN}" in page.locator(".amounts").first.inner_text()
        for place in (".source", "#phases td", "#programs td", ".annotation-text"):
            assert HOSTILE_SHOWN in page.locator(place).all_text_contents(), place
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_verdict_and_the_peak_need_no_javascript(browser, oom, tmp_path):
    with opened(browser, oom, tmp_path, java_script_enabled=False) as page:
        words = page.inner_text("body")
    for expected in ("Out of memory on cuda:0", SOURCE, "history", "live tensors 13.8 GiB"):
        assert expected in words
    assert "Flame graph" in words
    assert "Drag across" not in words
    assert "arrow keys" not in words


@pytest.fixture(scope="module")
def peak_page(browser, tmp_path_factory):
    """On a phone, with hostile text for a line, a module and a holder."""
    folder = tmp_path_factory.mktemp("flames")
    recording = peak_oom(folder / "recording", HOSTILE)
    with opened(browser, recording, folder, viewport={"width": 390, "height": 800}) as page:
        yield page


@pytest.fixture
def flames(peak_page):
    for name in ("By stack", "Show all"):
        peak_page.get_by_role("button", name=name).click()
    return peak_page.locator(".flames")


def bar(flames, text):
    return flames.locator(".flame button:visible").filter(has_text=text).first


def share(flames, text):
    return bar(flames, text).bounding_box()["width"] / bar(flames, "cuda:0").bounding_box()["width"]


def test_a_bar_of_the_flame_graph_is_as_wide_as_its_memory(flames):
    assert share(flames, "loss.backward()") == pytest.approx(4 / 14, abs=0.002)
    assert share(flames, "x = block(x)") == pytest.approx(3 / 14, abs=0.002)
    assert bar(flames, "blocks[*]").count() == 0
    flames.get_by_role("button", name="By module").click()
    assert share(flames, "blocks[*]") == pytest.approx(3 / 14, abs=0.002)
    assert share(flames, "mlp") == pytest.approx(2 / 14, abs=0.002)


def test_a_click_zooms_in_and_tells_all_that_is_known(flames):
    bar(flames, "x = block(x)").click()
    assert (share(flames, "x = block(x)"), bar(flames, "loss.backward()").count()) == (1, 0)
    assert share(flames, "from softmax") == pytest.approx(1 / 3, abs=0.002)
    bar(flames, "from softmax").hover()
    assert flames.locator(".told").inner_text() == (
        "1.0 GiB (7.1%)  activations from softmax, in blocks[*].attn"
    )
    bar(flames, "cuda:0").click()
    assert share(flames, "loss.backward()") == pytest.approx(4 / 14, abs=0.002)


def test_the_keyboard_walks_and_zooms_the_flame_graph(flames):
    def press(*keys):
        for key in keys:
            flames.page.keyboard.press(key)
        return flames.locator(":focus").text_content()

    press("Tab", *["ArrowUp"] * 5)
    assert press("ArrowDown", "ArrowRight", "Enter") == "train.py:305  loss.backward()  4.0 GiB"
    assert share(flames, "loss.backward()") == 1
    assert press("ArrowRight").startswith("train.py:20 ")
    assert share(flames, "train.py:20") == 1
    press("Escape")
    assert share(flames, "train.py:20") == pytest.approx(1.5 / 14, abs=0.002)
    assert flames.locator(".flame:visible [tabindex='0']").count() == 1


def test_the_users_text_stays_text_in_the_peak(flames):
    page = flames.page
    bar(flames, "train.py:304").click()
    assert HOSTILE_SHOWN in flames.locator(".told").inner_text()
    assert f"held by {HOSTILE_SHOWN}" in page.locator(".amounts").first.inner_text()
    assert "chunks of rows" in page.locator(".amounts").last.inner_text()
    assert page.locator("img, a, [onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_other_processes_and_a_distant_limit_show_on_request(browser, tmp_path):
    recording = record(tmp_path / "r", Framework(GIB, GIB), others=8 * GIB).finish()
    with opened(browser, recording, tmp_path) as page:
        figure = page.locator("figure").first
        assert "other processes" not in figure.inner_text()
        assert figure.locator(".annotation-text").all_text_contents() == ["peak 1.0 GiB"]
        figure.get_by_role("button", name="Zoom out to the limit").click()
        assert "other processes" in figure.inner_text()
        assert "limit 16.0 GiB" in figure.locator(".annotation-text").all_text_contents()


def test_the_heat_map_has_a_row_for_each_rank(browser, tmp_path):
    with opened(browser, cluster(tmp_path / "r", 4, odd=2, seconds=10), tmp_path) as page:
        plot = page.locator("#ranks .chart")
        assert plot.locator(".ytick").all_text_contents() == [f"rank {n}" for n in range(4)]
        assert plot.locator(".hm image").count() == 1
        rows = plot.evaluate("(plot) => plot.data[0].z")
    assert [(row[20], row[-20]) for row in rows] == [(1, None), (1, 1), (1, 3), (1, 1)]


def test_a_million_samples_give_a_small_page_with_every_spike(browser, tmp_path):
    random, count = np.random.default_rng(0), 1_000_000
    values = GIB + random.integers(0, GIB, count).astype(float)
    heights = 4 + np.arange(300) / 100
    # In threes, each of which is far narrower than a pixel.
    places = np.linspace(5, count - 50, len(heights) // 3).astype(int)[:, None] + [0, 2, 30]
    values[places.ravel()] = heights * GIB
    # Written to disk, they would take most of this test's time.
    short = on_host(tmp_path / "r", [GIB, GIB])
    timeline = attrs.evolve(short.timelines()[0], times_s=np.arange(count) / 10, values=values)
    long = attrs.evolve(short, timelines=[timeline], duration_s=count / 10)
    with opened(browser, long, tmp_path) as page:
        drawn = page.evaluate("document.querySelector('.chart').data[0].y.filter((gib) => gib > 3)")
    assert drawn == pytest.approx(heights)
    assert (tmp_path / "report.html").stat().st_size <= 6_000_000
