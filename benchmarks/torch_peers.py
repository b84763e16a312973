"""The `CORE` and `WIDE` workloads as a PyTorch user would write them, with its library functions."""

import math

import torch
import torch.nn.functional as F


def layer_norm(x, scale, bias):
    return F.layer_norm(x, x.shape[-1:], scale, bias)


def layer_norm_grad(x, scale, bias, cotangent):
    return torch.func.vjp(layer_norm, x, scale, bias)[1](cotangent)


def column_stats(x):
    variance, mean = torch.var_mean(x, 0, correction=0)
    return mean, variance


def adam_step(param, grad, mean, square):
    mean = torch.lerp(mean, grad, 0.1)
    square = torch.addcmul(0.999 * square.abs(), grad, grad, value=0.001)
    return torch.addcdiv(param, mean, square.sqrt() + 1e-8, value=-1e-3), mean, square


def gravity(targets, sources, mass):
    sep = targets[:, None] - sources
    return (mass[:, None] * sep / (sep * sep).sum(-1, keepdim=True).sqrt() ** 3).sum(1)


def mixture_logpdf(x, centre, log_scale, logit):
    z = (x[:, None] - centre) * torch.exp(-log_scale)
    return torch.logsumexp(logit.log_softmax(0) - log_scale - 0.5 * (z * z + math.log(2 * math.pi)), 1)


def sine_chain(x):
    for _ in range(100):
        x = torch.sin(x)
    return x


def biot_savart(targets, wire, current):
    sep = targets[:, None] - wire
    return (torch.linalg.cross(current[None], sep) / sep.norm(dim=-1, keepdim=True) ** 3).sum(1)


def great_circle(a, b):
    a, b = torch.deg2rad(a)[:, None], torch.deg2rad(b)[None]
    north, east = (torch.sin(0.5 * (a[..., k] - b[..., k])) ** 2 for k in range(2))
    h = north + east * torch.cos(a[..., 0]) * torch.cos(b[..., 0])
    return 12742.0 * torch.atan2(h.abs().sqrt(), (1 - h).abs().sqrt())


def column_pressure(density, tendency, metric):
    result = tendency.clone()
    result[..., 0] = -density[..., 0].cumsum(-1) / (1 + metric.abs())[:, None]
    return result


def finite_volume_step(a, b, c):
    state = [1 + 0.2 * torch.tanh(a), 0.1 * b, 0.1 * c]
    result = list(state)
    for axis in (0, 1):
        slope = [0.25 * (q.roll(-1, axis) - q.roll(1, axis)) for q in state]
        behind = [q + s for q, s in zip(state, slope, strict=True)]
        ahead = [(q - s).roll(-1, axis) for q, s in zip(state, slope, strict=True)]
        face = [0.5 * (p + q) for p, q in zip(behind, ahead, strict=True)]
        speed = face[1 + axis] / face[0]
        for k in range(3):
            flux = speed * face[k] - 0.5 * (ahead[k] - behind[k])
            result[k] = result[k] - 0.1 * (flux - flux.roll(1, axis))
    return tuple(result)


def jacobi(grid):
    u = grid.clone()
    for _ in range(20):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


PEERS = {
    "softmax": lambda x: x.softmax(-1),
    "softmax_small": lambda x: x.softmax(-1),
    "softmax_columns": lambda x: x.softmax(0),
    "layer_norm": layer_norm,
    "layer_norm_grad": layer_norm_grad,
    "rms_norm_bf16": lambda x, scale: F.rms_norm(x, x.shape[-1:], scale, 1e-6),
    "bias_gelu": lambda x, b: F.gelu(x + b, approximate="tanh"),
    "cross_entropy": lambda logits, labels: F.cross_entropy(logits, labels.long()),
    "argmax": lambda x: x.argmax(-1),
    "l2_norm": lambda x: torch.linalg.vector_norm(x),
    "column_stats": column_stats,
    "adam_step": adam_step,
    "add_transposed": lambda a, b: a + b.T,
    "l1_distance": lambda a, b: (a[:, None] - b).abs().sum(-1),
    "kernel_density": lambda q, points: torch.exp(-0.5 * (q[:, None] - points).square().sum(-1)).mean(1),
    "gravity": gravity,
    "pairwise_sqdist": lambda a, b: (a[:, None] - b).square().sum(2),
    "mixture_logpdf": mixture_logpdf,
    "sum_axis0": lambda x: x.sum(0),
    "sine_chain": sine_chain,
    "biot_savart": biot_savart,
    "great_circle": great_circle,
    "cumsum_rows": lambda x: x.cumsum(-1),
    "cumsum_columns": lambda x: x.cumsum(0, dtype=x.dtype),
    "column_pressure": column_pressure,
    "roughness": lambda volume: sum(volume.diff(dim=k).square().sum() for k in range(3)),
    "finite_volume_step": finite_volume_step,
    "depthwise_3x3": lambda image, taps, bias: F.conv2d(image, taps, bias, padding=1, groups=len(bias)),
    "per_pixel_gram": lambda a, b: torch.einsum("ahwk,bhwk->abhw", a, b),
    "jacobi": jacobi,
    "dropout": lambda x: F.dropout(x, 0.1),
}

# In eager mode `cdist` spares these the array of all pairs. The compiler does better with the plain form.
EAGER = {
    "l1_distance": lambda a, b: torch.cdist(a, b, p=1),
    "pairwise_sqdist": lambda a, b: torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square(),
}
