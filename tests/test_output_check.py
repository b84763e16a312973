import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autotune.runner import inputs
from autotune.runner.check import Reference
from autotune.runner.log import Wrong


def normal(*shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape).astype(dtype))


def reference(function, *arrays, **options):
    def run(arrays):
        return [jnp.asarray(function(*map(np.asarray, arrays)))]

    return Reference(run, arrays, run(arrays), **options)


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return [jnp.asarray(array)]


@pytest.mark.parametrize("size", [100, 300_000], ids=["in numpy", "compiled"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_one_wrong_element_is_found_however_small_the_values(size, dtype):
    expected = reference(lambda x: (x * 1e-12).astype(dtype), normal(size, dtype=dtype))
    [right] = expected.outputs
    expected.verify([jnp.nextafter(right, jnp.ones_like(right))])
    for value in (np.nan, np.inf, 1e-11):
        with pytest.raises(Wrong, match=r"output 0 has .* at \[77\]"):
            expected.verify(changed(right, 77, value))


def test_nans_and_infinities_must_match():
    expected = reference(lambda x: x, jnp.array([np.nan, np.inf, 1, 2]))
    expected.verify(expected.outputs)
    for index, value in [(0, 1), (1, -np.inf), (1, 3e38)]:
        with pytest.raises(Wrong):
            expected.verify(changed(expected.outputs[0], index, value))


def test_integers_are_exact_and_types_count():
    expected = reference(lambda x: x, jnp.array([2**30, 5]))
    with pytest.raises(Wrong, match="1073741825"):
        expected.verify([jnp.array([2**30 + 1, 5])])
    with pytest.raises(Wrong, match=r"int32\[1\], not int32\[2\]"):
        expected.verify([jnp.array([5])])


def test_a_cancelling_sum_may_be_reordered_but_not_cut_short():
    x = np.asarray(normal(100_000))
    x = x - x.mean()
    expected = reference(np.sum, jnp.asarray(x))
    reordered = x.reshape(-1, 16).sum(0).sum()
    assert abs(reordered / float(expected.outputs[0]) - 1) > 1e-3
    expected.verify([jnp.asarray(reordered)])
    with pytest.raises(Wrong):
        expected.verify([jnp.asarray(x[:-1].sum())])


def test_a_result_that_is_nothing_but_rounding_may_round_otherwise():
    x = normal(256, 1000)
    expected = reference(lambda x: (x - x.mean(1, keepdims=True)).sum(1), x)
    centred = np.asarray(x) - np.asarray(x).mean(1, keepdims=True)
    expected.verify([jnp.asarray(centred.cumsum(1)[:, -1])])
    with pytest.raises(Wrong):
        expected.verify([jnp.asarray(centred[:, 1:].sum(1))])


def test_a_near_tie_may_go_either_way_but_a_true_tie_may_not():
    x = jnp.array([[0.3, 0.5, 0], [0.7, 0.7, 0]]), jnp.array([[0.4, 0.2, 0], [0.1, 0.1, 0]])
    expected = reference(lambda a, b: (a + b).argmax(1), *x)
    expected.verify([jnp.array([0, 0])])
    expected.verify([jnp.array([1, 0])])
    for wrong in ([2, 0], [0, 1]):
        with pytest.raises(Wrong):
            expected.verify([jnp.array(wrong)])


def test_float64_decides_where_xla_is_off():
    x = normal(5000)
    truth = np.asarray(x, np.float64)
    expected = reference(lambda x: x * np.float32(1.01), x, exact=lambda output, positions: truth[positions])
    expected.verify([x])
    expected.verify([x * 0.99])
    assert 0 < expected.xla_error < 0.01
    for wrong in ([x * 1.1], changed(x, 1234, np.nan), changed(x, 1234, 9)):
        with pytest.raises(Wrong):
            expected.verify(wrong)


def found(function, shapes, given=None):
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    jitted = jax.jit(function)
    return inputs.find(lambda arrays: [jitted(*arrays)], specs, given or [None] * len(specs), seed=0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jnp.linalg.cholesky, [(24, 24)]),
        (lambda a, b: jnp.exp(-jnp.square(a[:, None] - b).sum(-1)), [(8, 128), (9, 128)]),
        (lambda x: jnp.log(x).sum(), [(50,)]),
    ],
    ids=["cholesky", "wide rbf", "logarithms"],
)
def test_other_ranges_are_tried_until_the_outputs_say_something(function, shapes):
    _, [output] = found(function, shapes)
    assert np.isfinite(output).all()
    assert np.count_nonzero(output) > output.size / 2


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda a, b: (jnp.square(a[:, None] - b).sum(-1) < 1e4).all(1), ["float32", "float32"]),
        (lambda x: jnp.isnan(x).any(1), ["bfloat16"]),
        (lambda x: (x < 0).all(0), ["int8"]),
        (lambda a, b: (a == b).all(1), ["uint32", "uint32"]),
        (lambda mask: mask.any(1), ["bool"]),
    ],
    ids=["all within reach", "any NaN", "all negative", "equal rows", "any set"],
)
def test_a_test_over_whole_rows_gets_inputs_with_both_answers(function, types):
    specs, jitted = [jax.ShapeDtypeStruct((64, 64), jnp.dtype(name)) for name in types], jax.jit(function)
    _, [output] = inputs.find(lambda arrays: [jitted(*arrays)], specs, [None] * len(specs), seed=0)
    assert output.any() and not output.all()


def test_given_inputs_are_kept_unless_they_say_nothing():
    x = normal(4, 8)
    assert found(jax.nn.softmax, [(4, 8)], [x])[0][0] is x
    assert np.ptp(found(jax.nn.softmax, [(4, 8)], [jnp.ones((4, 8))])[1][0]) > 0
    assert found(lambda x: x * jnp.nan, [(4, 8)]) is None
