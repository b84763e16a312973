"""Twenty functions from other fields, each at a small, an odd and a large size: name -> (function, specs)."""

import jax
import jax.numpy as jnp
from jax import lax


# Graphics
def tone_map(image):
    light = jnp.abs(image)
    luminance = light @ jnp.array([0.2126, 0.7152, 0.0722], image.dtype)
    return (light / (1 + luminance[..., None])) ** (1 / 2.2)


def sobel(image):
    p = jnp.pad(image, 1, mode="edge")
    across = p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:] - p[:-2, :-2] - 2 * p[1:-1, :-2] - p[2:, :-2]
    down = p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:] - p[:-2, :-2] - 2 * p[:-2, 1:-1] - p[:-2, 2:]
    return jnp.sqrt(across**2 + down**2)


def nearest_hit(directions, centres):
    rays = directions / jnp.linalg.norm(directions, axis=-1, keepdims=True)
    along = rays @ centres.T
    miss = jnp.square(centres).sum(-1) - along**2
    return jnp.where(miss < 0.25, along - jnp.sqrt(jnp.abs(0.25 - miss)), 1e3).min(-1)


def composite_rays(density, colour):
    alpha = 1 - jnp.exp(-jax.nn.softplus(density) * 0.05)
    reaching = jnp.cumprod(jnp.concatenate([jnp.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1), 1)
    return ((alpha * reaching)[..., None] * jax.nn.sigmoid(colour)).sum(1)


# Signal processing
def fir_filter(signal, taps):
    return jnp.convolve(signal, taps, mode="same")


def frame_energy(signal):
    frames = signal[: len(signal) // 80 * 80].reshape(-1, 80)
    return 10 * jnp.log10(jnp.square(frames * jnp.hanning(80)).mean(-1) + 1e-9)


def periodogram(times, values):
    phase = jnp.linspace(0.1, 20, 200)[:, None] * times
    return jnp.square((values * jnp.cos(phase)).sum(-1)) + jnp.square((values * jnp.sin(phase)).sum(-1))


def pooling_gradient(x):
    def pooled(x):
        return jnp.square(lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")).sum()

    return jax.grad(pooled)(x)


# Finance
def black_scholes(moneyness, term):
    spot, years = 100 * jnp.exp(0.2 * moneyness), 0.1 + jnp.abs(term)
    spread = 0.3 * jnp.sqrt(years)
    d = (jnp.log(spot / 100) + 0.095 * years) / spread
    cdf = jax.scipy.stats.norm.cdf
    return spot * cdf(d) - 100 * jnp.exp(-0.05 * years) * cdf(d - spread)


def asian_option(shocks):
    paths = 100 * jnp.exp(jnp.cumsum(0.0002 + 0.01 * shocks, axis=1))
    return jnp.maximum(paths.mean(1) - 100, 0).mean()


def max_drawdown(returns):
    wealth = jnp.cumsum(0.01 * returns, axis=0)
    return (lax.cummax(wealth, axis=0) - wealth).max(0)


# Statistics
def logistic_gradient(weights, features, labels):
    def loss(w):
        logits = features @ w
        return (jax.nn.softplus(logits) - (labels > 0) * logits).mean()

    return jax.value_and_grad(loss)(weights)


def assign_clusters(points, centres):
    return jnp.square(points[:, None] - centres).sum(-1).argmin(1)


def moments(x):
    z = (x - x.mean(0)) / x.std(0)
    return (z**3).mean(0), (z**4).mean(0) - 3


def group_norm(x):
    grouped = x.reshape(*x.shape[:-1], 8, -1)
    mean, variance = grouped.mean((1, 2, 4), keepdims=True), grouped.var((1, 2, 4), keepdims=True)
    return jax.nn.silu(((grouped - mean) * lax.rsqrt(variance + 1e-5)).reshape(x.shape))


# Molecular dynamics
def lennard_jones_forces(positions):
    def energy(r):
        sep = r[:, None] - r
        sep -= 8 * jnp.round(sep / 8)
        inverse = 1 / (jnp.square(sep).sum(-1) + 0.5) ** 3
        return (inverse**2 - inverse).sum()

    return jax.grad(energy)(positions)


def neighbour_energy(positions, neighbours):
    sep = positions[:, None] - positions[neighbours]
    return jnp.square(1 - jnp.exp(1 - jnp.sqrt(jnp.square(sep).sum(-1) + 1e-6))).sum(-1)


def bond_angles(chain):
    bonds = jnp.diff(chain, axis=0)
    unit = bonds / jnp.linalg.norm(bonds, axis=-1, keepdims=True)
    return jnp.arctan2(
        jnp.linalg.norm(jnp.cross(unit[:-1], unit[1:]), axis=-1), (unit[:-1] * unit[1:]).sum(-1)
    )


# Optimisers
def clipped_momentum(param, grad, velocity):
    velocity = 0.9 * velocity + grad * jnp.minimum(1, 1 / jnp.linalg.norm(grad))
    return param - 0.01 * velocity, velocity


def adafactor_step(param, grad):
    square = grad**2 + 1e-30
    rows, columns = square.mean(1, keepdims=True), square.mean(0, keepdims=True)
    update = grad * lax.rsqrt(rows / rows.mean()) * lax.rsqrt(columns)
    return param - 0.01 * update / jnp.maximum(1, jnp.sqrt(jnp.square(update).mean()))


# Each function's argument specs, and what fills them in at the three sizes.
_SIZES = {
    tone_map: (["f32[{},{},3]"], (64, 64), (301, 457), (1080, 1920)),
    sobel: (["f32[{},{}]"], (96, 96), (301, 457), (2160, 2048)),
    nearest_hit: (["f32[{0},3]", "f32[{1},3]"], (1024, 16), (10007, 37), (65536, 128)),
    composite_rays: (["f32[{0},{1}]", "f32[{0},{1},3]"], (256, 32), (1021, 97), (8192, 192)),
    fir_filter: (["f32[{0}]", "f32[{1}]"], (4096, 15), (100003, 31), (2000000, 64)),
    frame_energy: (["f32[{}]"], (16000,), (480011,), (4800000,)),
    periodogram: (["f32[{}]"] * 2, (64,), (1009,), (16384,)),
    pooling_gradient: (["f32[{0},{1},{1},{2}]"], (2, 16, 16), (7, 30, 27), (32, 56, 64)),
    black_scholes: (["f32[{}]"] * 2, (4096,), (100003,), (2000000,)),
    asian_option: (["f32[{},{}]"], (256, 64), (3001, 101), (16384, 252)),
    max_drawdown: (["f32[{},{}]"], (250, 32), (1259, 101), (5000, 512)),
    logistic_gradient: (["f32[{1}]", "f32[{0},{1}]", "f32[{0}]"], (512, 16), (10007, 37), (32768, 128)),
    assign_clusters: (["f32[{0},{2}]", "f32[{1},{2}]"], (512, 8, 2), (10007, 13, 7), (32768, 64, 16)),
    moments: (["f32[{},{}]"], (512, 16), (10007, 37), (16384, 256)),
    group_norm: (["f32[{0},{1},{1},{2}]"], (1, 16, 32), (3, 29, 56), (8, 64, 128)),
    lennard_jones_forces: (["f32[{},3]"], (64,), (509,), (2048,)),
    neighbour_energy: (["f32[{0},3]", "i32[{0},{1}]"], (256, 16), (5003, 27), (32768, 64)),
    bond_angles: (["f32[{},3]"], (1024,), (50021,), (1000000,)),
    clipped_momentum: (["f32[{}]"] * 3, (8192,), (100003,), (2000000,)),
    adafactor_step: (["f32[{},{}]"] * 2, (64, 128), (509, 301), (2048, 1024)),
}

FIELDS = {
    f"{function.__name__}_{label}": (function, [spec.format(*size) for spec in specs])
    for function, (specs, *sizes) in _SIZES.items()
    for label, size in zip(("small", "odd", "large"), sizes, strict=True)
}
