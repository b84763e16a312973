import pytest

from autotune.core.engine.policy import Stats, decide, is_megamorphic

FIRST = Stats(executions=1)
WARM = Stats(executions=100, compiles=3)
MEGAMORPHIC = Stats(executions=11, compiles=11)


@pytest.mark.parametrize(
    ("mode", "always", "stats", "requests", "pending", "generate", "final"),
    [
        ("strict", False, MEGAMORPHIC, 1, 10, True, True),
        ("lazy", True, MEGAMORPHIC, 1, 0, True, True),
        ("lazy", True, WARM, 1, 0, True, True),
        ("async", True, WARM, 1, 10, True, True),
        ("lazy", False, MEGAMORPHIC, 5, 0, False, True),
        ("async", False, MEGAMORPHIC, 5, 0, False, True),
        ("lazy", False, FIRST, 1, 0, True, True),
        ("async", False, FIRST, 1, 10, True, True),
        ("async", False, WARM, 1, 9, True, True),
        ("async", False, WARM, 5, 10, False, False),
        ("lazy", False, WARM, 1, 0, False, False),
        ("lazy", False, WARM, 2, 10, True, True),
    ],
)
def test_rules_in_order(mode, always, stats, requests, pending, generate, final):
    verdict = decide(mode, always, stats, requests, pending)
    assert (verdict.generate, verdict.final) == (generate, final)


@pytest.mark.parametrize(
    ("compiles", "executions", "already", "expected"),
    [(10, 10, False, False), (11, 549, False, True), (11, 550, False, False), (11, 10**6, True, True)],
)
def test_megamorphism(compiles, executions, already, expected):
    assert is_megamorphic(Stats(executions, compiles, megamorphic=already)) == expected
