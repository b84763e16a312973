import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from autotune.runner.contest import Contest
from autotune.runner.log import Log
from autotune.runner.protocol import Writer
from autotune.runner.race import Standing, duel, protect, race
from autotune.runner.records import Job


class Machine:
    """Made-up times: they drift by 2x, scatter, and are now and then interrupted."""

    def __init__(self, seed, scatter=0.05, interrupted=0.05):
        self.random, self.now = np.random.default_rng(seed), 0.0
        self.scatter, self.interrupted = scatter, interrupted

    def sampler(self, time_us):
        def sample():
            time = time_us * 2 ** (0.5 + 0.5 * math.sin(20 * self.now))
            time *= math.exp(self.random.normal(0, self.scatter))
            time *= self.random.uniform(1.5, 5) if self.random.random() < self.interrupted else 1
            self.now += time / 1e6
            return time

        return sample

    def race(self, *times, seconds=1):
        return race([self.sampler(time) for time in times], seconds, self.random, clock=lambda: self.now)


@pytest.mark.parametrize("noise", [(0.05, 0.05), (0.3, 0.3)], ids=["idle", "busy"])
def test_copies_of_the_default_do_not_win(noise):
    wins = [any(s.wins for s in Machine(seed, *noise).race(5000, 5000, 5000)) for seed in range(200)]
    assert sum(wins) <= 2


def test_ten_percent_faster_wins():
    assert sum(Machine(seed).race(2500, 2500 / 1.1)[1].wins for seed in range(100)) >= 95


def test_a_steady_lead_within_the_margin_is_no_win():
    standings = race([lambda: 100.0, lambda: 99.0, lambda: 90.0], 1, np.random.default_rng(0))
    assert [standing.wins for standing in standings] == [False, False, True]


def test_a_slow_program_gets_few_rounds_in_which_a_large_lead_still_counts():
    _, fast, same = Machine(0, 0.02, 0).race(2e3, 2e2, 2e3, seconds=0)
    assert (fast.samples, fast.wins, same.wins) == (6, True, False)


def test_a_lead_that_noise_hides_at_first_gets_more_rounds():
    rivals = [Machine(seed, 0.1).race(400, 280, seconds=0)[1] for seed in range(20)]
    assert sum(rival.wins for rival in rivals) >= 18
    assert 6 < max(rival.samples for rival in rivals) <= 20


def test_rounds_are_shuffled():
    order = []
    race([lambda i=i: order.append(i) or 1.0 for i in range(3)], 1, np.random.default_rng(0))
    assert {tuple(order[i : i + 3]) for i in range(0, len(order), 3)} == set(itertools.permutations(range(3)))


def test_a_duel_spends_samples_on_close_calls():
    samples = [duel(lambda t=t: t, lambda: 100.0).samples for t in (500.0, 130.0, 101.0, 95.0, 20.0)]
    assert samples == [1, 2, 6, 14, 6]


def test_a_duel_sees_through_drift():
    machine = Machine(0)
    ratios = [duel(machine.sampler(800), machine.sampler(1000)).ratio for _ in range(50)]
    assert np.median(ratios) == pytest.approx(0.8, rel=0.03)


@pytest.mark.parametrize(
    ("rivals", "topn", "expected"),
    [
        ([(0.5, True), (0.4, True), (0.6, True)], 3, [2, 1, 0]),
        ([(0.5, True), (0.4, True)], 2, [2, 0]),
        ([(0.5, True), (0.4, True)], 1, [2]),
        ([(0.97, False), (1.5, False)], 1, [0]),
        ([(1.5, False), (0.97, False), (0.98, True)], 3, [3, 0, 2]),
        ([], 3, [0]),
    ],
)
def test_only_winners_rank_above_the_default(rivals, topn, expected):
    standings = [Standing(ratio, 0, 16, 1, wins) for ratio, wins in [(1, False), *rivals]]
    assert protect(standings, topn) == expected


def test_a_contest_recovers_from_a_stall_in_its_best_candidate():
    stalls = [20_000.0]

    def build(size):
        def sample():
            return stalls.pop() if size == 1 and stalls else 100.0 * size

        return SimpleNamespace(outputs=lambda again: (), sample=sample)

    space = SimpleNamespace(ranked=lambda: range(1, 30), neighbours=lambda _: [], predict=float)
    space.features = lambda size: {"size": size}
    subject = SimpleNamespace(scope="g0", space=space, build=build, verify=len)
    subject.code = subject.encode = subject.decode = subject.describe = str
    job = Job(topn=1, budget_s=None, seed=0, max_cores=1, max_workspace=0)
    contest = Contest(subject, lambda: 1000.0, Log(Writer(len, bytes(16)), job))
    contest.search.suggest([1])
    while contest.step():
        pass
    assert contest.best_us == pytest.approx(100)
