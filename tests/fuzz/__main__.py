"""Fuzz the parsers, under a cap on memory and on each input's time. From the tests folder:

    python -m fuzz [TARGET ...] --rounds 5000 --seed 1    seeded, and needs nothing more
    python -m fuzz [TARGET ...] --atheris 60              guided by coverage, for 60 s each
    python -m fuzz TARGET --replay FILE

An input that fails is kept in the folder that is printed.
"""

import argparse
import contextlib
import faulthandler
import functools
import multiprocessing
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from importlib import import_module, metadata
from pathlib import Path
from random import Random

MOST_BYTES = 2**31
MOST_CPU_S = 5


def limit():
    with contextlib.suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    # Unlike a Python handler, this ends a C call that never returns.
    faulthandler.register(signal.SIGVTALRM, chain=True)


def seeded(name, rounds, seed, kept):
    from fuzz.mutations import mutated
    from fuzz.targets import TARGETS

    check, make_seeds = TARGETS[name]
    seeds, random = make_seeds(), Random(f"{name} {seed}")
    assert all(map(check, seeds)), f"a seed of {name} is not valid"
    accepted = failed = 0
    for number in range(rounds):
        # It is written first, so that it outlasts a crash.
        path = kept / f"{name}-{number}"
        path.write_bytes(data := mutated(seeds[number % len(seeds)], random))
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_CPU_S)
        try:
            accepted += check(data)
        except Exception:  # noqa: BLE001 - it is reported, and the search goes on
            failed += 1
            print(f"{path} failed:\n{traceback.format_exc(-3)[-1500:]}", flush=True)
        else:
            path.unlink()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(f"{name}: {accepted} accepted, {rounds - accepted - failed} refused, {failed} failed")
    return failed


def guided(names, seconds, more, kept):
    import atheris

    with atheris.instrument_imports(include=["stormlog"]):
        from fuzz.mutations import mutated
        from fuzz.targets import TARGETS

        names = names or list(TARGETS)
        for name in names:
            check, make_seeds = TARGETS[name]
            (kept / name).mkdir()
            for number, seed in enumerate([*make_seeds(), *map(Path.read_bytes, more)]):
                (kept / name / f"seed-{number}").write_bytes(seed)
                # Readers and analyzers are imported when they are first used.
                check(seed)

    def mutate(data, most_bytes, seed):
        if seed % 2:
            return atheris.Mutate(data, most_bytes)
        return mutated(data, Random(seed))[:most_bytes]

    def fuzz(name):
        def check(data):
            try:
                TARGETS[name][0](data)
            except Exception:
                # atheris may end a forked process before libFuzzer has saved the input.
                (kept / f"{name}-failed").write_bytes(data)
                raise

        options = f"-max_total_time={seconds} -timeout=30 -rss_limit_mb=1024 -verbosity=0"
        places = [str(kept / name), f"-artifact_prefix={kept / name}-"]
        arguments = ["fuzz", *places, *options.split(), "-print_final_stats=1"]
        atheris.Setup(arguments, check, custom_mutator=mutate)
        atheris.Fuzz()

    failed = 0
    for name in names:
        print(name, flush=True)
        # libFuzzer ends its process, and a fork spares instrumenting everything again.
        child = multiprocessing.get_context("fork").Process(target=fuzz, args=(name,))
        child.start()
        child.join()
        failed += bool(child.exitcode)
    return failed


def main():
    parser = argparse.ArgumentParser("fuzz", __doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--atheris", type=int, metavar="SECONDS")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="More seeds for atheris.")
    parser.add_argument("--replay", type=Path)
    args = parser.parse_args()
    limit()
    # An overflow would be printed on the user's terminal.
    warnings.simplefilter("error", RuntimeWarning)
    # The search for plugins would take most of the time.
    metadata.entry_points = functools.cache(metadata.entry_points)
    if args.replay:
        check, _ = import_module("fuzz.targets").TARGETS[args.targets[0]]
        print("accepted" if check(args.replay.read_bytes()) else "refused")
        return
    print(kept := Path(tempfile.mkdtemp(prefix="stormlog-fuzz-")), flush=True)
    if args.atheris:
        failed = guided(args.targets, args.atheris, args.also, kept)
    else:
        names = args.targets or import_module("fuzz.targets").TARGETS
        failed = sum(seeded(name, args.rounds, args.seed, kept) for name in names)
    with contextlib.suppress(OSError):
        kept.rmdir()
    sys.exit(bool(failed))


main()
