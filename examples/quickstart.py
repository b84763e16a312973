"""Tune a function from Python, and time it beside `jax.jit`: `python examples/quickstart.py`."""

import timeit

import jax
import jax.numpy as jnp

import autotune


def coulomb(positions, charges):
    """The electric potential at each particle."""
    distances = jnp.sqrt(jnp.square(positions[:, None] - positions).sum(-1) + 1e-2)
    return (charges / distances).sum(1)


def milliseconds(function, *args):
    return 1e3 * min(timeit.repeat(lambda: function(*args).block_until_ready(), number=1, repeat=20))


if __name__ == "__main__":
    positions = jax.random.normal(jax.random.key(0), (1024, 3))
    charges = jax.random.normal(jax.random.key(1), (1024,))

    print(autotune.compile(coulomb, positions, charges, topn=3, budget=3))

    tuned = autotune.jit(coulomb)
    print(tuned.explain(positions, charges))
    print(f"jax.jit      {milliseconds(jax.jit(coulomb), positions, charges):.2f} ms")
    print(f"autotune.jit {milliseconds(tuned, positions, charges):.2f} ms")
