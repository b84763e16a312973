"""The machine's limits, and what a group asks of them."""

import jax
import pytest

from autotune.core.compiler import Compiler
from autotune.core.runtime.program import Program
from autotune.manifests import roofline
from autotune.manifests.schema import GroupInfo
from autotune.runner import limits

MACHINE = {"gflop_s": 100, "copy_gb_s@1000": 200, "copy_gb_s@1000000000": 10}


def test_a_groups_demands_are_counted_and_its_size_is_timed():
    x = jax.ShapeDtypeStruct((256, 128), "float32")
    groups = Compiler(Program.export(lambda x, y: (x + y) / x - y, x, x)).groups
    (demands,) = map(limits.demands, groups)
    assert (demands.flops, demands.bytes_moved) == (3 * x.size, 3 * 4 * x.size)
    machine = limits.measure_limits(groups, cores=2)
    assert set(machine) == {"gflop_s", f"copy_gb_s@{12 * x.size}"}
    assert roofline.least([demands], machine).time_us > 0
    assert limits.measure_limits([], cores=2) == {}


@pytest.mark.parametrize(
    ("fields", "machine", "expected"),
    [
        ({"flops": 1e6, "bytes_moved": 2e3, "repeats": 3}, MACHINE, (30, "arithmetic")),
        ({"flops": 0, "bytes_moved": 2e3}, MACHINE, (0.01, "copy")),
        ({"flops": 1e6, "bytes_moved": 1e8}, MACHINE, (1e4, "copy")),
        ({}, MACHINE, None),
        ({"flops": 1, "bytes_moved": 1}, {"gflop_s": 0, "copy_gb_s@x": 1}, None),
    ],
)
def test_the_slower_limit_binds_at_the_nearest_size(fields, machine, expected):
    assert roofline.least([GroupInfo(name="g0", **fields)], machine) == expected
