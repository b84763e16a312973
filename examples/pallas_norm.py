"""A Pallas kernel with a tuned block size: `python examples/pallas_norm.py`, or

autotune compile examples/pallas_norm.py:rms_norm --arg 'f32[1024,512]' --arg 'f32[512]'

On a CPU, Pallas only interprets, so the times there say nothing about an accelerator.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import autotune


def plain_norm(x, scale):
    return scale * x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


@autotune.tunable(
    rows=[8, 16, 32, 64, 128, 256],
    where=lambda x, rows: len(x) % rows == 0,
    default={"rows": 8},
    reference=plain_norm,
    rtol=1e-5,
    atol=1e-6,
)
def rms_norm(x, scale, *, rows):
    def kernel(x_ref, scale_ref, out_ref):
        out_ref[...] = plain_norm(x_ref[...], scale_ref[...])

    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // rows,),
        in_specs=[block, pl.BlockSpec((1, x.shape[1]), lambda i: (0, 0))],
        out_specs=block,
        interpret=jax.default_backend() == "cpu",
    )(x, scale[None])


if __name__ == "__main__":
    x, scale = jax.random.normal(jax.random.key(0), (1024, 512)), jnp.linspace(0.5, 1.5, 512)
    print(autotune.compile(rms_norm, x, scale))
    print(
        f"{rms_norm.best(x, scale)} is off by {jnp.abs(rms_norm(x, scale) - plain_norm(x, scale)).max():.1g}"
    )
