"""Measure the size of `stormlog report`, and how long Chromium takes to draw it.

    python benchmarks/report.py [--samples 1000000] [--ranks 1024]

One generated recording has a GPU and a host, whose noisy levels change in every sample, and 200
spikes of one sample each. The other is that of ranks.py, with 1,000 samples a rank. Drawing is
timed from navigation until the last open chart is painted, in a browser that is already running.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import ranks
from playwright.sync_api import sync_playwright

import stormlog
from stormlog.plugin import Device, DeviceSeen, Series
from stormlog.testing import RecordingBuilder

GIB = 2**30
SPIKES = 200
LOADS = 5
MOST_BYTES, LONGEST_S = 6_000_000, 2.0
PAINTED = """async () => {
  const open = [...document.querySelectorAll(".chart")].filter((p) => !p.closest("details"));
  while (!open.every((p) => p.querySelector("svg"))) await new Promise((go) => setTimeout(go, 5));
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
  return performance.now() / 1000;
}"""
SPIKES_DRAWN = "document.querySelector('[data-chart]').data[0].y.filter((gib) => gib > 50).length"


def long_run(folder, samples):
    random = np.random.default_rng(0)
    live = 20 * GIB + random.integers(0, 8 * GIB, samples)
    live[np.linspace(1, samples - 2, SPIKES).astype(int)] = 60 * GIB
    levels = {
        Series("allocated_bytes", "cuda:0"): live,
        Series("reserved_bytes", "cuda:0"): np.maximum.accumulate(live),
        Series("job_bytes", scope="device"): 3 * GIB + random.integers(0, GIB, samples),
    }
    builder = RecordingBuilder(folder)
    builder.event(DeviceSeen(device=Device(name="cuda:0", capacity_bytes=80 * GIB)))
    for series, values in levels.items():
        builder.samples(series, values.tolist())
    builder.finish()


def drawn(browser, file):
    """The wall time, the CPU time of the page's process, and the spikes in the first chart."""
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")
        page.goto(file.as_uri())
        wall_s = page.evaluate(PAINTED)
        metrics = {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}
        return wall_s, metrics["ProcessTime"], page.evaluate(SPIKES_DRAWN)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=1024)
    options = parser.parse_args()
    cases = {
        f"{options.samples:,} samples": (lambda f: long_run(f, options.samples), SPIKES),
        f"{options.ranks:,} ranks": (lambda f: ranks.generate(f, options.ranks, 1000, 5), 0),
    }
    print("recording          CPU to write     size  to draw  CPU to draw  spikes kept")
    all_right = True
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        for index, (name, (generate, spikes)) in enumerate(cases.items()):
            folder, file = Path(root, str(index)), Path(root, f"{index}.html")
            generate(folder)
            started_s = time.process_time()
            stormlog.export(folder, file, to="html")
            write_s, size = time.process_time() - started_s, file.stat().st_size
            loads = [drawn(browser, file) for _ in range(LOADS)]
            wall_s, cpu_s, kept = map(statistics.median, zip(*loads, strict=True))
            all_right &= size <= MOST_BYTES and wall_s <= LONGEST_S and kept == spikes
            print(
                f"{name:18} {write_s:10.1f} s {size / 1e6:5.2f} MB {wall_s:6.2f} s {cpu_s:10.2f} s"
                f"  {kept} of {spikes}",
                flush=True,
            )
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main())
