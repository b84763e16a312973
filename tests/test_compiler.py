"""What the compiler makes of whole programs: groups, leftovers, memory, limits and hashes."""

import dataclasses
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import workloads
from fields import FIELDS
from inputs import arguments, needs_x64
from jax import lax
from kernel_tools import LIMITS, compiler_for, every_group, generated, run, run_guarded

from autotune.core.compiler import ProgramTooLarge
from autotune.core.fusion.cuts import Fusion
from autotune.core.ir import inline
from autotune.core.runtime import kernels
from autotune.core.tiling.pool import Limits
from autotune.core.tiling.tiling import Nest, Tiling

CASES = workloads.CORE | workloads.WIDE | workloads.WHOLE


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def shrunk(specs):
    """The same ranks with every long extent made short and odd."""
    short = lambda match: str(n if (n := int(match[0])) <= 64 else 37 + n % 23 * 2)  # noqa: E731
    return [spec[:4] + re.sub(r"\d+", short, spec[4:]) for spec in specs]


def executable(compiler):
    program = compiler.build(every_group(compiler)).program
    return jax.jit(program.call, donate_argnums=program.donated).lower(*program.inputs).compile()


SMALL = {name: (f, shrunk(specs)) for name, (f, specs) in (workloads.CORE | workloads.WIDE).items()}
SMALL |= {name: case for name, case in FIELDS.items() if name.endswith("small")}


@pytest.mark.parametrize("name", [*SMALL, "transformer_grad"])
def test_workload_agrees_with_jax(name):
    function, specs = SMALL.get(name) or CASES[name]
    with jax.enable_x64(needs_x64(specs)):
        args = arguments(specs)
        compiler = compiler_for(function, *args)
        assert {left.operation for left in compiler.leftovers} <= {"while", "dot_general"}
        expected = jax.tree.leaves(jax.jit(function)(*args))
        for ours, theirs in zip(run(compiler, every_group(compiler), *args), expected, strict=True):
            theirs = np.asarray(theirs, np.float64)
            tolerance = (2e-2 if "bf16" in name else 2e-4) * np.abs(theirs).max()
            np.testing.assert_allclose(np.asarray(ours, np.float64), theirs, 0, tolerance)


@pytest.mark.parametrize(
    "name, share",
    [("l1_distance", 1), ("kernel_density", 1), ("gravity", 8), ("pairwise_sqdist", 1), ("biot_savart", 8),
     ("great_circle", 1), ("roughness", 0.1), ("finite_volume_step", 0.1)],
)  # fmt: skip
def test_temporaries_stay_small(name, share):
    function, specs = CASES[name]
    with jax.enable_x64(needs_x64(specs)):
        args = arguments(specs)
        temporaries = executable(compiler_for(function, *args)).memory_analysis().temp_size_in_bytes
    assert temporaries < share * sum(array.nbytes for array in args) + 65536


def test_what_stays_with_xla_is_named_and_splits_the_groups():
    def function(x):
        return jnp.tanh(jnp.sort(jnp.exp(x) * 2, axis=0) @ x.T).sum(0)

    x = normal(420, 400)
    compiler = compiler_for(function, x)
    assert len(compiler.groups) == 2
    reasons = {left.operation: left.reason for left in compiler.leftovers}
    assert reasons.keys() == {"sort", "dot_general"} and "large matrix products" in reasons["dot_general"]
    np.testing.assert_allclose(*run(compiler, every_group(compiler), x), function(x), atol=0.1)
    np.testing.assert_allclose(*run(compiler, (None, every_group(compiler)[1]), x), function(x), atol=0.1)


def test_axes_that_are_split_and_then_merged():
    def function(x, y):
        doubled = 2 * x
        return doubled, doubled.reshape(144, 12) + y

    x, y = normal(9, 3, 64), normal(144, 12)
    np.testing.assert_allclose(generated(function, x, y)[1], function(x, y)[1], 1e-6)


def test_a_costly_value_under_a_stencil_slides_through_scratch():
    def function(x):
        padded = jnp.pad(jnp.tanh(x), 1)
        return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]

    x = normal(600, 700)
    compiler = compiler_for(function, x)
    choice = every_group(compiler)
    assert "at the first" in compiler.show("loops", choice)
    np.testing.assert_allclose(*run(compiler, choice, x), function(x), atol=1e-5)


def test_sums_of_differences_along_each_axis_share_one_pass():
    x = normal(130, 128, 131)
    compiler = compiler_for(workloads.roughness, x)
    choice = every_group(compiler)
    assert compiler.describe(0, choice[0]).count("two-phase") == 1
    np.testing.assert_allclose(*run(compiler, choice, x), workloads.roughness(np.float64(x)), 1e-5)


def test_a_wrapped_and_a_padded_row_may_lead_to_the_same_next_row():
    def function(x):
        rows = jnp.tanh(x)
        return rows + jnp.roll(rows, 1, 0) + jnp.pad(rows, ((1, 0), (0, 0)))[:-1] + jnp.roll(rows, 1, 1)

    x = normal(4, 2400)
    compiler = compiler_for(function, x)
    fusion, nest = Fusion(1000, 6, 0, 2), Nest((0, 1), 1, 1, (1, 1))
    np.testing.assert_allclose(
        *run(compiler, (Tiling(fusion, (nest,), ((1, 1),), 1),), x), function(x), atol=1e-5
    )


def test_a_small_constant_array_is_broadcast_along_its_own_axis():
    def function(pixels):
        return (pixels - jnp.array([0.4, 0.5, 0.6])) * jnp.array([2.0, 3.0])[:, None, None]

    pixels = normal(2, 50, 3)
    np.testing.assert_allclose(*generated(function, pixels), function(pixels), 1e-6)


@pytest.mark.parametrize("trips", [1, 8, 9, 16, 17, 50])
def test_joined_steps_of_a_loop_are_all_taken(trips):
    def function(x):
        return lax.fori_loop(0, trips, lambda k, v: v * 3 + k, x)

    x = np.arange(5000, dtype=np.int32)
    compiler = compiler_for(function, x)
    np.testing.assert_array_equal(*run(compiler, every_group(compiler), x), function(x))


@pytest.mark.skipif(not os.environ.get("LARGE_ARRAYS"), reason="needs 8 GB of memory; set LARGE_ARRAYS=1")
def test_more_elements_than_32_bits_count():
    rows = (1 << 15) + 3
    x = jnp.zeros((rows, 65537), jnp.int8).at[-1, -2].set(5).at[rows // 2, 7].set(3)
    flipped, highest, total = generated(lambda x: (x[::-1] + 1, x.max(1), x.sum(dtype=jnp.int32)), x)
    assert x.size > 2**31 and (flipped[0, -2], flipped[-1, -1], highest[-1], total) == (6, 1, 5, 8)
    with jax.enable_x64(True):
        assert generated(jnp.argmax, x)[0] == x.size - 2


def test_a_scan_keeps_its_columns_on_one_tile_whatever_the_guards():
    def function(x):
        sums = x.cumsum(0)
        return sums.at[:8, 5:100].max(-x[:8, 5:100])

    x = np.arange(16 * 150, dtype=np.int32).reshape(16, 150) % 7
    space = compiler_for(function, x).space(0, LIMITS)
    tiling = Tiling(Fusion(1000, 0, 0, 2), (Nest((0, 1), 1, 2, (1, 1)),), ((1, 3),), 1)
    np.testing.assert_array_equal(*run_guarded(space, tiling, [x]), function(jnp.asarray(x)))


def test_empty_axes():
    def function(nothing, x):
        return x + nothing.sum(1), jnp.concatenate([nothing, x[:, None]], 1) * 2, nothing * 2

    x = normal(37)
    compiler = compiler_for(function, np.zeros((37, 0), np.float32), x)
    total, joined, empty = run(compiler, every_group(compiler), np.zeros((37, 0), np.float32), x)
    np.testing.assert_array_equal(total, x)
    np.testing.assert_array_equal(joined[:, 0], 2 * x)
    assert empty.shape == (37, 0)


def test_the_search_does_not_trade_a_stencils_scratch_for_a_large_workspace():
    function, specs = CASES["finite_volume_step"]
    args = arguments(specs)
    space = compiler_for(function, *args).space(0, Limits(2, 1 << 28))
    largest = max(space.planner.plan(tiling.fusion).workspace for tiling in (space.best, *space.ranked()))
    assert largest <= 0.1 * sum(array.nbytes for array in args)


@pytest.mark.parametrize("short", [2, 3, 4, 5])
def test_short_trailing_axes_fill_the_lanes_without_gathers(short):
    def function(x):
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    x = normal(4096, short)
    compiler = compiler_for(function, x)
    choice = every_group(compiler)
    code = compiler.show("llvm", choice)
    assert "shufflevector" in code and "load float" not in code and "store float" not in code
    np.testing.assert_allclose(*run(compiler, choice, x), function(x), 1e-5)


def test_groups_inside_control_flow():
    def function(x, flag):
        def step(carry, row):
            return jnp.tanh(carry + row), carry.sum()

        last, sums = lax.scan(step, x[0], x)
        return lax.cond(flag, lambda: jnp.exp(last) * sums.max(), lambda: jnp.sin(last))

    x = normal(30, 500)
    compiler = compiler_for(function, x, True)
    assert any(group.in_loop for group in compiler.groups) and len(compiler.groups) >= 3
    for flag in (True, False):
        np.testing.assert_allclose(
            *run(compiler, every_group(compiler), x, flag), function(x, flag), 1e-4, 1e-4
        )
    seen = jax.jit(compiler.probe().call)(x, True)
    assert [array.shape for array in seen] == [a.shape for group in compiler.groups for a in group.inputs]


def test_a_stencil_loop_makes_no_copy_per_step():
    text = executable(compiler_for(workloads.jacobi, f32(300, 300))).as_text()
    body = next(part for part in text.split("\n\n") if "autotune_launch" in part)
    assert not re.search(r"f32\[300,300\]\S* copy\(", body)


@pytest.mark.parametrize(
    "function, in_place", [(lambda x: jnp.tanh(x), True), (lambda x: x + x[::-1], False)]
)
def test_a_donated_buffer_is_overwritten_only_where_that_is_safe(function, in_place):
    x = normal(5000)
    compiler = compiler_for(function, x, donated=[0])
    compiled = executable(compiler)
    assert ("output_to_operand_aliasing" in compiled.as_text()) == in_place
    np.testing.assert_allclose(*compiled(jnp.array(x)), function(x), 1e-5)


def test_two_phase_results_do_not_depend_on_the_cores():
    x = normal(3_000_001)
    compiler = compiler_for(jnp.sum, x)
    (tiling,) = every_group(compiler)
    assert "two-phase" in compiler.describe(0, tiling)
    sums = {float(compiler.trial(0, dataclasses.replace(tiling, cores=n))(x)[0]) for n in [1, 2, 3, 8] * 3}
    assert len(sums) == 1


def test_a_long_argmax_is_shared_among_cores():
    x = normal(2_000_003)
    x[[77_000, 150_000]] = 9
    compiler = compiler_for(jnp.argmax, x)
    (tiling,) = every_group(compiler)
    assert tiling.cores > 1 and run(compiler, (tiling,), x)[0] == 77_000


@pytest.mark.parametrize("limits", [Limits(1, 1 << 30), Limits(4, 0), Limits(4, 20_000)])
def test_every_listed_tiling_is_within_the_limits(limits):
    space = compiler_for(lambda x: jax.nn.softmax(x, 0), f32(500, 300)).space(0, limits)
    pool = space.ranked()
    assert len(pool) == len(set(pool)) > 3
    for tiling in pool[:: len(pool) // 3]:
        assert tiling.cores <= limits.max_cores
        assert kernels.load(space, tiling, {})[0].workspace <= limits.max_workspace


def test_the_modeled_ranking_protects_the_default():
    compiler = compiler_for(jax.nn.softmax, f32(512, 512))
    assert any(compiler.modeled(LIMITS, 1)[0][0])
    for topn in (2, 3, 10):
        ranking = [choice for choice, _ in compiler.modeled(LIMITS, topn)]
        assert len(set(ranking)) == topn and (None,) in ranking
    assert compiler_for(jnp.tanh, f32(4)).modeled(LIMITS, 1)[0][0] == (None,)


def test_a_tiling_moves_to_another_shape_and_nonsense_is_replaced():
    (tiling,) = every_group(compiler_for(jax.nn.softmax, f32(2000, 1000)))
    assert Tiling.from_json(tiling.to_json()) == tiling
    x = normal(7, 33)
    compiler = compiler_for(jax.nn.softmax, x)
    broken = [tiling.nests[0]._replace(order=(5, 5)), tiling.nests[0]._replace(width=10**6)]
    others = [dataclasses.replace(tiling, nests=(nest,)) for nest in broken]
    for given in (tiling, *others, dataclasses.replace(tiling, fusion=Fusion(0, True, 9, -1), cores=10**9)):
        np.testing.assert_allclose(
            *run(compiler, compiler.adapt((given,), LIMITS), x), jax.nn.softmax(x), 1e-5
        )


def test_hashes_follow_what_is_computed():
    def digest(function, *shape):
        return compiler_for(function, f32(*shape), f32(*shape)).digest

    def spelled(first, second):
        return jnp.sort(first) * 2 + second

    variants = [spelled, lambda a, b: jnp.sort(b) * 2 + a, lambda a, b: jnp.sort(a) * 3 + b]
    variants += [
        lambda a, b: jnp.sort(a, 0) * 2 + b,
        lambda a, b: lax.fori_loop(0, 20, lambda _, c: c + b, a),
    ]
    variants += [lambda a, b: lax.fori_loop(0, 21, lambda _, c: c + b, a)]
    variants += [lambda a, b: lax.fori_loop(0, 20, lambda _, c: c + a, b)]
    assert (
        len({digest(function, 8, 8) for function in variants} | {digest(spelled, 8, 9)}) == len(variants) + 1
    )
    assert digest(spelled, 8, 8) == digest(lambda x, y: jnp.sort(x) * 2 + y, 8, 8)


def test_shapes_of_one_function_share_a_structure():
    small, large = (
        compiler_for(workloads.layer_norm, f32(b, n), f32(n), f32(n)) for b, n in [(8, 64), (99, 100)]
    )
    assert (small.family, small.groups[0].structure) == (large.family, large.groups[0].structure)
    assert "where n0 = 99, n1 = 100" in large.show("groups", ())


def test_a_program_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(inline, "MAX_OPERATIONS", 50)
    with pytest.raises(ProgramTooLarge, match="50 operations"):
        compiler_for(workloads.sine_chain, f32(8))


def test_a_very_long_chain():
    def function(x):
        for k in range(1200):
            x = abs(x - k % 7)
        return x

    x = np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(*generated(function, x), function(x))


def test_the_first_of_equals_in_a_window_gets_the_gradient_in_every_loop_order():
    def gradient(x):
        return jax.grad(lambda y: lax.reduce_window(y, -np.inf, lax.max, (2, 3), (2, 1), "VALID").sum())(x.T)

    x = np.random.default_rng(0).integers(0, 2, (40, 24)).astype("f4")
    space, fusion = compiler_for(gradient, x).space(0, LIMITS), Fusion(1000, 0, 0, 2)
    (phase,) = space.phases(fusion, 1)
    ones = (1,) * phase.rank
    for shape in phase.shapes:
        tiling = Tiling(fusion, (Nest(*shape, 1, ones),), (ones,), 1)
        np.testing.assert_array_equal(run_guarded(space, tiling, [x])[0], gradient(x))


def test_a_gathered_position_is_a_full_integer_in_lanes():
    def function(x, rows):
        return (x + jnp.arange(3)).take(rows, mode="clip")

    with jax.enable_x64(True):
        x, rows = np.arange(3) << 40, np.arange(131, dtype="i4") % 3
        np.testing.assert_array_equal(*generated(function, x, rows), function(x, rows))
