"""Ordinary JAX functions that gain from tuning. `autotune compile --topn 3` tunes them in this checkout."""

import jax
import jax.numpy as jnp

import autotune


@autotune.jit
def lennard_jones(positions):
    """The force on each atom from all the others."""
    offsets = positions[:, None] - positions
    squared = jnp.square(offsets).sum(-1, keepdims=True) + 0.25
    sixth = squared**-3
    return (24 * (2 * sixth - 1) * sixth / squared * offsets).sum(1)


@autotune.jit
def soft_nearest(points, centres):
    """A smooth distance from each point to its nearest centre."""
    distances = jnp.square(points[:, None] - centres).sum(-1)
    return -jax.nn.logsumexp(-distances, axis=1)


@autotune.jit
def gated_norm(x, gate, scale):
    """A gated activation followed by a normalisation of each row."""
    y = x * jax.nn.sigmoid(gate)
    y = y - y.mean(-1, keepdims=True)
    return scale * y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-5)
