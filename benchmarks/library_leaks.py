"""Score Stormlog on leaks that released libraries had, and on the releases that fixed them.

    python benchmarks/library_leaks.py [--keep FOLDER] [NAME ...]

Each program in library_leaks/ runs twice, without its comments: with the releases that its
`# expect:` line needs, and with those of its `# fixed:` line. pip installs them, without their
requirements, into a temporary folder that later runs reuse. They have wheels for Python 3.11.

The first leak of medium severity or more must be at a line that ends in `# blame`, and must have
the expected library, and the expected cause or a holder that contains the expected text. The fixed
release may get no finding of that severity, and no warning while it runs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).with_suffix("").glob("*.py"))}
STORMLOG = Path(sys.executable).with_name("stormlog")
CACHE = Path(tempfile.gettempdir(), "stormlog-library-leaks", sys.implementation.cache_tag)
SERIOUS = {"medium", "high", "critical"}
MEASURES = ["Leak found", "Line", "Library", "Holder or cause", "No alarm once fixed"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done


def install(releases):
    # A package counts as a library, and not as the user's code, by this folder's name.
    folder = CACHE / releases / "site-packages"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:"]
        run(*pip, "--target", folder, *releases.split(","))
    return folder


def record(source, releases, folder):
    """The serious findings, most important first, and the warnings given while the job ran."""
    folder.mkdir(parents=True)
    (folder / "job.py").write_text(re.sub(r"(?m)(^|  )# .*$", "", source))
    env = {**os.environ, "PYTHONPATH": str(install(releases))}
    said = run(STORMLOG, "run", "-o", "recording", "job.py", cwd=folder, env=env).stderr
    report = json.loads(run(STORMLOG, "analyze", folder / "recording", "--format", "json").stdout)
    findings = [finding for finding in report["findings"] if finding["severity"] in SERIOUS]
    # The last is the summary.
    return findings, re.findall(r"Stormlog: (.*)", said)[:-1]


def judge(leak, expected, source):
    """Whether the line, the library and the holder or cause are right, and what each was."""
    blamed = {n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# blame")}
    location = leak["location"] or {}
    place = location and f"{Path(location['file']).name}:{location['line']}"
    library = (leak.get("library") or {}).get("name")
    if "holder" in expected:
        kept = expected["holder"] in (leak["holder"] or ""), leak["holder"]
    else:
        kept = expected["cause"] == leak["cause"], leak["cause"]
    return [
        (place in [f"job.py:{line}" for line in blamed], place),
        (library == expected["library"], library),
        kept,
    ]


def score(name, folder):
    source = PROGRAMS[name].read_text()
    expected = dict(
        pair.split("=", 1) for pair in re.search("# expect: leak (.*)", source)[1].split()
    )
    findings, _ = record(source, expected["needs"], folder / "leaking")
    leak = next((finding for finding in findings if finding["kind"] == "leak"), None)
    results = [(True, None), *judge(leak, expected, source)] if leak else [(False, None)] * 4
    findings, warnings = record(source, re.search("# fixed: (.*)", source)[1], folder / "fixed")
    alarms = [finding["title"] for finding in findings] + warnings
    results.append((not alarms, "; ".join(alarms)))
    cells = ["yes" if is_right else f"no: `{got}`" if got else "no" for is_right, got in results]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return [is_right for is_right, _ in results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for recordings")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no program is named {min(unknown)}. Choose from {', '.join(PROGRAMS)}")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    print(f"| Program | {' | '.join(MEASURES)} |\n|---|{'---|' * len(MEASURES)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        rows = [score(name, folder / name) for name in dict.fromkeys(options.names or PROGRAMS)]
    totals = [f"{sum(column)} of {len(rows)}" for column in zip(*rows, strict=True)]
    print(f"| All | {' | '.join(totals)} |")
