"""Blockwise attention in plain JAX, with its block sizes tuned: `python examples/attention.py`, or

autotune compile examples/attention.py:attention --arg 'f32[N,64]' --arg 'f32[N,64]' \\
    --arg 'f32[N,64]' --dim N=2048,4096
"""

import timeit

import jax
import jax.numpy as jnp

import autotune


def plain_attention(q, k, v):
    return jax.nn.softmax(q @ k.T / q.shape[1] ** 0.5) @ v


@autotune.tunable(
    rows=[64, 128, 256, 512, 1024],
    columns=[256, 512, 1024, 2048],
    where=lambda q, k, rows, columns: len(q) % rows == 0 and len(k) % columns == 0,
    default=lambda q, k: {"rows": len(q), "columns": len(k)},  # One block, which is plain attention.
    reference=plain_attention,
)
def attention(q, k, v, *, rows, columns):
    """Holds only `rows` x `columns` scores at a time, so that they stay in the cache."""
    keys, values = (x.reshape(-1, columns, x.shape[1]) for x in (k, v))

    def attend(queries):
        def absorb(state, block):
            peak, total, weighted = state
            scores = queries @ block[0].T
            new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(1, keepdims=True)
            return (new_peak, total, decay * weighted + weights @ block[1]), None

        zeros = jnp.zeros((rows, 1), q.dtype)
        start = zeros - jnp.inf, zeros, jnp.zeros((rows, v.shape[1]), q.dtype)
        (_, total, weighted), _ = jax.lax.scan(absorb, start, (keys, values))
        return weighted / total

    return jax.lax.map(attend, q.reshape(-1, rows, q.shape[1]) / q.shape[1] ** 0.5).reshape(len(q), -1)


if __name__ == "__main__":
    q, k, v = jax.random.normal(jax.random.key(0), (3, 4096, 64))
    print(autotune.compile(attention, q, k, v))

    for name, function in (
        ("jax.jit, plain", jax.jit(plain_attention)),
        (attention.best(q, k, v), attention),
    ):
        seconds = timeit.repeat(lambda f=function: f(q, k, v).block_until_ready(), number=1, repeat=10)
        print(f"{1e3 * min(seconds):6.1f} ms  {name}")
