"""From parsed argument specs to what a function can be traced with."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autotune.manifests import specs
from autotune.manifests.errors import AutotuneWarning, UsageError
from autotune.manifests.specs import ArraySpec


def parse_if_spec(leaf: Any) -> Any:
    return specs.parse_argument(leaf)[1] if isinstance(leaf, str) and specs.is_array_spec(leaf) else leaf


def bind(tree: Any, dims: Mapping[str, int]) -> Any:
    """`tree` with each spec made a `jax.ShapeDtypeStruct` of these sizes."""
    return jax.tree.map(lambda leaf: _struct(leaf, dims) if isinstance(leaf, ArraySpec) else leaf, tree)


def load_array(path: Path) -> np.ndarray:
    """A `.npy` file's array, in C order and this machine's byte order. Nothing is ever unpickled."""
    try:
        # Mapping it checks the header against the file's size before any memory is taken.
        mapped = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except Exception as error:  # NumPy's parser of the header raises many kinds.
        raise UsageError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if mapped.dtype.kind not in "biufc" or mapped.dtype.char in "gG":
        advice = "NumPy saves bfloat16 like that; " if mapped.dtype.str == "|V2" else ""
        raise UsageError(f"{path} holds {mapped.dtype}, which JAX does not take; {advice}use --inputs")
    array = np.array(mapped, mapped.dtype.newbyteorder("="), order="C")
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrowed != array.dtype and array.dtype.kind in "fc":
        message = f"{path.name} holds {array.dtype}, which JAX reads as {narrowed}; --x64 keeps it"
        warnings.warn(message, AutotuneWarning, stacklevel=2)
    return array


def accepts_keyword(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    except ValueError:  # it has no signature to go by
        pass
    return True


def require_fit(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"the arguments do not fit ({', '.join(signature.parameters)}): {error}. "
            "Give each with --arg, as in --arg 'f32[8,128]', or all with --inputs"
        ) from None


def describe(tree: Any) -> str:
    """The arrays' types, such as `f32[8,128], i32[]`."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]
    return ", ".join(jax.typeof(array).str_short(short_dtypes=True) for array in arrays)


def _struct(spec: ArraySpec, dims: Mapping[str, int]) -> jax.ShapeDtypeStruct:
    if spec.dtype == "key":
        return jax.ShapeDtypeStruct(spec.bound(dims), jax.eval_shape(jax.random.key, 0).dtype)
    if jax.dtypes.canonicalize_dtype(spec.dtype) != jnp.dtype(spec.dtype):
        raise UsageError(f"JAX has no {spec.dtype} unless 64-bit types are on; add --x64, or x64 = true")
    return jax.ShapeDtypeStruct(spec.bound(dims), jnp.dtype(spec.dtype))
