import itertools
import math

import numpy as np

from autotune.core.tiling import surrogate
from autotune.core.tiling.search import Search


class Grid:
    """1,536 candidates (block, unroll, order), of which (11, 5, "c") is the fastest."""

    def __init__(self, pool=None, model=None):
        self.all = list(itertools.product(range(32), range(12), "abcd"))
        self.pool, self.model = pool or self.all, model

    def ranked(self):
        return self.pool

    def neighbours(self, candidate):
        block, unroll, _ = candidate
        near = [c for c in self.all if abs(c[0] - block) + abs(c[1] - unroll) + (c[2] != candidate[2]) == 1]
        return near

    def predict(self, candidate):
        return self.model and self.model(candidate)

    def features(self, candidate):
        block, unroll, order = candidate
        return {"block": block, "order": order} | ({"unroll": unroll} if unroll else {})


def true_time(candidate):
    block, unroll, order = candidate
    return (1 + abs(block - 11) / 8) * (1 + abs(unroll - 5) / 5) * (1 if order == "c" else 1.5)


def run(search, steps, time=true_time, seconds=lambda candidate: None):
    asked = []
    while len(asked) < steps and (candidate := search.ask()) is not None:
        search.tell(candidate, time(candidate), seconds(candidate))
        asked.append(candidate)
    return asked


def test_finds_the_optimum_in_a_twentieth_of_the_space_despite_failures():
    for seed in range(3):
        search = Search(Grid(), seed)
        run(search, 75, lambda c: None if c[0] > 24 else true_time(c))
        assert search.best(1) == [(11, 5, "c")]


def test_the_seed_fixes_the_order():
    assert run(Search(Grid(), 1), 20) == run(Search(Grid(), 1), 20) != run(Search(Grid(), 2), 20)


def test_a_rough_model_is_followed_and_a_wrong_one_overcome():
    rough = Search(Grid(model=lambda c: true_time((c[0] - 1, c[1], c[2]))))
    assert run(rough, 12)[0] == (12, 5, "c")
    assert rough.best(1) == [(11, 5, "c")]
    wrong = Search(Grid(model=lambda c: 1 / true_time(c)))
    run(wrong, 100)
    assert wrong.best(1) == [(11, 5, "c")]


def test_the_pool_grows_around_the_best():
    search = Search(Grid(pool=[(3, 1, "a"), (25, 9, "b")]))
    run(search, 80)
    assert search.best(1) == [(11, 5, "c")]


def test_suggestions_come_first_and_nothing_comes_twice():
    grid = Grid(pool=[(0, 0, "a"), (1, 0, "a")])
    grid.neighbours = lambda candidate: []
    search = Search(grid)
    search.tell((1, 0, "a"), 2.0)
    search.suggest([(7, 7, "d"), (1, 0, "a"), (7, 7, "d")])
    assert run(search, 10) == [(7, 7, "d"), (0, 0, "a")]


def test_when_everything_fails_there_is_no_best():
    search = Search(Grid(pool=Grid().all[:15]))
    assert len(run(search, 99, lambda c: None)) == 15
    assert search.best(3) == []


def test_compiled_code_is_reused_when_new_code_is_dear():
    def codes_compiled(price):
        compiled = set()

        def seconds(candidate):
            fresh = candidate[1:] not in compiled
            compiled.add(candidate[1:])
            return 0.01 + price * fresh

        run(Search(Grid(model=lambda c: 1), code=lambda c: c[1:]), 40, seconds=seconds)
        return len(compiled)

    assert codes_compiled(1.0) < 0.75 * codes_compiled(0.0)


def test_a_search_longer_than_the_surrogate_remembers(monkeypatch):
    monkeypatch.setattr(surrogate, "MAX_POINTS", 20)
    monkeypatch.setattr(surrogate, "_FIT_POINTS", 10)
    noise = np.random.default_rng(0)
    search = Search(Grid())
    assert len(set(run(search, 150, lambda c: true_time(c) * math.exp(noise.normal(0, 0.02))))) == 150
    assert true_time(search.best(1)[0]) < 1.15
