"""Arguments as people type them, and `.npy` files as they save them."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from autotune.arguments import load_array
from autotune.manifests.errors import AutotuneWarning, UsageError
from autotune.manifests.specs import ArraySpec, bindings, parse_argument, parse_dims


@pytest.mark.parametrize(
    "text",
    [
        "f32[2048,1024]",
        "float32[2048, 1024]",
        " F32 [ 2048 , 1024, ] ",
        "fp32[2048x1024]",
        "f32[2_048,\u00a01_024]",
        "jnp.float32(2048, 1024)",
        "f32[(2048, 1024)]",
        "'f32[2048,1024]'",
    ],
)
def test_spellings_of_one_spec(text):
    assert parse_argument(text) == (None, ArraySpec("float32", (2048, 1024)))


@pytest.mark.parametrize(
    ("text", "keyword", "value"),
    [
        ("bf16[]", None, ArraySpec("bfloat16", ())),
        ("s32[B,0]", None, ArraySpec("int32", ("B", 0))),
        ("u8[h2x2]", None, ArraySpec("uint8", ("h2x2",))),
        ("mask=pred[4]", "mask", ArraySpec("bool", (4,))),
        ("3", None, 3),
        ("-3.0", None, -3.0),
        ("eps = 1e-5", "eps", 1e-5),
        ("True", None, True),
        ("bias=none", "bias", None),
        ("how='mean'", "how", "mean"),
        ("données/poids [1].NPY", None, Path("données/poids [1].NPY")),
        ("./lr=3.npy", None, Path("lr=3.npy")),
    ],
)
def test_other_values(text, keyword, value):
    assert parse_argument(text) == (keyword, value)
    assert type(parse_argument(text)[1]) is type(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flaot32[8]", "Did you mean 'float32'"),
        ("zzz[8]", "The dtypes are"),
        ("f32", "Add a shape"),
        ("f32[8,", "lacks a ']'"),
        ("f32[-1]", "the extent '-1'"),
        ("f32[8,,8]", "the extent ''"),
        ("f32[8 8]", "the extent '8 8'"),
        ("f32[1.5]", "the extent '1.5'"),
        ("weights.pkl", "Only .npy files"),
        ("__import__('os').getcwd()", "is not an argument"),
        ("f32[" + "1," * 33 + "]", "limit of 32 axes"),
        ("9" * 5000, "limit of 4096 characters"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UsageError, match=message):
        parse_argument(text)


def test_dimensions_combine():
    dims = parse_dims(["B=1, 8,8", "T = [2]", "T=3"])
    shapes = [ArraySpec("bool", ("B", "T")).bound(b) for b in bindings([ArraySpec("bool", ("T", "B"))], dims)]
    assert shapes == [(1, 2), (1, 3), (8, 2), (8, 3)]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({}, "add --dim B="),
        ({"B": [1], "C": [1]}, "no argument uses the dimension C"),
        ({"B": []}, "make 0 shapes"),
        ({"B": range(2000)}, "limit is 1 to 1024"),
        ({"B": [2**41]}, r"limit of 2\^40 elements"),
        ({"B": [-1]}, "whole numbers"),
        ({"B": 8}, "whole numbers"),
    ],
)
def test_wrong_dimensions(dims, message):
    spec = ArraySpec("bool", ("B",))
    with pytest.raises(UsageError, match=message):
        [spec.bound(binding) for binding in bindings([spec], dims)]


VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("saved", [np.asfortranarray(VALUES), VALUES.astype(">f4"), VALUES[0, 1], VALUES[:0]])
def test_npy_layouts(tmp_path, saved):
    np.save(tmp_path / "a.npy", saved)
    array = load_array(tmp_path / "a.npy")
    np.testing.assert_array_equal(array, np.asarray(saved, np.float32), strict=True)
    assert array.flags.c_contiguous


def test_npy_of_doubles_says_that_jax_narrows_it(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    with pytest.warns(AutotuneWarning, match="--x64"):
        load_array(tmp_path / "a.npy")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_npy_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Touch(tmp_path / "ran")]))
    (tmp_path / "b.npy").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    for name in ("a.npy", "b.npy"):
        with pytest.raises(UsageError, match="file of numbers"):
            load_array(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_npy_that_is_cut_short_or_holds_text(tmp_path):
    path = tmp_path / "a.npy"
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        )
    with pytest.raises(UsageError, match="not a whole"):
        load_array(path)
    np.save(path, ["a"])
    with pytest.raises(UsageError, match="JAX does not take"):
        load_array(path)
