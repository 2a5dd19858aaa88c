"""Which values `stormlog fit` tries, and for how long. No job runs here."""

import itertools
import math
import random
import statistics

import pytest

from stormlog._cli.fit.accelerators import Taken
from stormlog._cli.fit.length import Course, Length, Moment
from stormlog._cli.fit.run import Run
from stormlog._cli.fit.search import Goal, Trial, best_of, next_value
from stormlog._cli.fit.trials import Trials

LIMIT = 10**9
ANSWERS = [1, 3, 9, 17, 26, 60, 150, 222, 1000, 2500, 123_457]


def estimates_of(peak_of, limit):
    trials = []
    while value := next_value(trials, Goal(limit_bytes=limit)):
        if (peak := peak_of(value)) is None:
            trials.append(Trial(value=value, error="too long"))
        else:
            trials.append(Trial(value=value, peak_bytes=peak, fits=peak <= limit))
    return trials


@pytest.mark.parametrize("answer", [1, 2, 3, 37, 1000, 123_457])
@pytest.mark.parametrize(
    ("peak_of", "most_trials"),
    [
        (lambda n: 10**6 + 777 * n, 8),
        # At first, the optimizer's step is the peak.
        (lambda n: max(10**6 + n, 5 * 10**5 + 20_000 * n), 12),
        (lambda n: n * n, 8),
        (lambda n: int(1e9 * math.log(n + 1)), 20),
    ],
)
def test_the_search_is_exact_in_few_trials(peak_of, most_trials, answer):
    trials = estimates_of(peak_of, peak_of(answer))
    assert best_of(trials).value == answer
    assert len(trials) <= most_trials


def test_the_search_finds_the_end_of_a_level_stretch():
    assert best_of(estimates_of(lambda n: 512 * math.ceil(n / 100), 512 * 7)).value == 700


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1024), (2, 1023)])
def test_a_value_at_which_the_job_fails_does_not_fit(shortest, longest):
    trials = estimates_of(lambda n: n if shortest <= n <= longest else None, 2**30)
    outcomes = {trial.value: (trial.fits, trial.error) for trial in trials}
    assert (outcomes[longest], outcomes[longest + 1]) == ((True, None), (False, "too long"))


def searched(run_of, **goal):
    """`run_of` is given the value and the order."""
    goal = Goal(limit_bytes=LIMIT, is_exact=False, **goal)
    trials = Trials(goal, Length(), None, lambda order, show: run_of(order.command[0], order))
    while value := trials.next_value():
        trials.make(value, [value], print)
    return trials.made


def ran(peak, end="ended", device="host", reached=(1, 0), **more):
    """A run that passes the limit shows no more than that."""
    peak, end = (LIMIT + 1, "limit") if peak > LIMIT else (int(peak), end)
    return Run(taken=Taken(peak, device), end=end, reached=Moment(*reached), **more)


@pytest.mark.parametrize(
    ("share_at", "usual_trials"),
    [
        pytest.param(lambda x: 0.25 + 0.75 * x, 5, id="linear"),
        pytest.param(lambda x: 0.2 + 0.8 * x * x, 6, id="quadratic"),
        pytest.param(lambda x: 0.2 + 0.4 * x + 0.4 * x * x, 6, id="both"),
        pytest.param(lambda x: max(0.5, 0.1 + 0.9 * x), 7, id="flat at first"),
        pytest.param(lambda x: 0.2 + 0.8 * x**0.5, 7, id="slowing"),
        pytest.param(lambda x: 0.15 + 0.2 * math.ceil(4 * x), 10, id="stairs"),
    ],
)
def test_noisy_runs_give_a_value_that_fits_when_15_percent_more_does_not(share_at, usual_trials):
    counts, noise = [], random.Random(0)
    for answer in ANSWERS:
        trials = searched(
            lambda value, order, answer=answer: ran(
                LIMIT * share_at(value / (answer + 0.3)) * noise.uniform(0.995, 1.005)
            )
        )
        found = best_of(trials).value
        assert found <= answer < math.ceil(found * 1.15), (answer, trials)
        for before, trial in itertools.pairwise(trials):
            assert trial.value <= 32 * before.value
        counts.append(len(trials))
    assert statistics.median(counts) <= usual_trials


def test_a_run_that_only_just_fits_is_not_the_answer():
    trials = searched(lambda value, order: ran(LIMIT * (0.2 + 0.8 * value / 513)))
    assert 513 / 1.15 < best_of(trials).value < 513 / 1.02
    trials = searched(lambda value, order: ran(LIMIT * (0.2 if value < 500 else value / 513)))
    assert [trial.fits for trial in trials if trial.value == 512] == [False]
    assert 513 / 1.15 < best_of(trials).value < 513 / 1.02


@pytest.mark.parametrize("multiple", [3, 8, 10, 64])
def test_a_job_may_take_only_multiples(multiple):
    trials = searched(lambda n, order: ran(2e8 + n * 1.1e6, "failed" if n % multiple else "ended"))
    assert 727 / 1.15 < best_of(trials).value <= 727
    assert len(trials) <= 11


def test_a_job_that_ignores_the_value_or_always_fails_is_soon_given_up():
    assert [t.fits for t in searched(lambda value, order: ran(2e8))] == [True] * 8
    assert [t.value for t in searched(lambda value, order: ran(2e8, "failed"))] == [2, 24, 320]
    assert [t.value for t in searched(lambda value, order: ran(2e9), step=8)] == [16, 8]


def test_a_batch_that_is_larger_than_the_data_is_no_answer():
    def run_of(value, order):
        return ran(2e8 + value * 1e5, reached=(1, 9)) if value <= 300 else ran(1e8)

    assert 300 / 1.1 <= best_of(searched(run_of)).value <= 300


def test_a_trial_is_made_again_if_another_finds_a_later_peak():
    evaluation = Moment(20, 50)

    def run_of(value, order):
        if value == 2 or (value == 16 and evaluation not in order.length.jumps):
            return ran(1e8 + value * 1e7, "settled", reached=(8, 10))
        return ran(1e8 + value * 1e8, "settled", reached=(30, 80), last_jump=evaluation)

    assert best_of(searched(run_of)).value in (8, 9)


def test_what_a_job_loads_on_the_host_does_not_count_against_its_gpu():
    def run_of(value, order):
        if order.on_host is None:
            return ran(2 * LIMIT, has_accelerators=True)
        return ran(value * 9e7, device="cuda:0", has_accelerators=True)

    assert best_of(searched(run_of)).value == 11


def stopped_at(peak_at, *, steps_at=lambda s: 0, cpu_at=lambda s: s, setup_at=bool, **length):
    course = Course(Length(**length))
    for seconds in range(1, 2000):
        now = Moment(seconds, steps_at(seconds))
        course.see(now, peak_at(seconds), cpu_at(seconds), setup_at(seconds))
        if course.is_far_enough:
            return seconds
    return None


def rising_at(start_s):
    return lambda seconds: 100 if seconds < start_s else 500


def test_a_trial_ends_a_few_steps_after_its_peak():
    assert stopped_at(rising_at(3), steps_at=lambda s: 100 * s) == 8
    assert stopped_at(rising_at(3), steps_at=lambda s: s // 15) == 75
    assert stopped_at(rising_at(3), steps_at=lambda s: s, steps=40) == 40
    assert stopped_at(rising_at(3), steps_at=lambda s: s, jumps=(Moment(50, 50),)) == 76
    assert stopped_at(lambda s: 2**s, steps_at=lambda s: s) == 36
    assert stopped_at(rising_at(3), steps_at=lambda s: s, quiet_s=math.inf) is None


def test_a_slow_start_does_not_pass_for_settled():
    assert stopped_at(rising_at(18)) > 18
    assert stopped_at(rising_at(55), cpu_at=lambda s: 0) > 55
    assert stopped_at(rising_at(200), setup_at=lambda s: min(s, 190)) > 200
    assert stopped_at(rising_at(300), steps_at=lambda s: max(s - 300, 0), counts_steps=True) > 300
    assert stopped_at(rising_at(40), has_shown_growth=True, jumps=(Moment(40),)) > 40


def test_a_job_without_steps_settles():
    assert stopped_at(rising_at(2)) == 23
    assert stopped_at(rising_at(2), cpu_at=lambda s: 0) in (62, 63)
    assert stopped_at(rising_at(2), has_shown_growth=True) == 7
