"""The codecs as their formulas, for autograd, on Python's own integers. None of our code."""

import math

import torch

WORD = 2**64


def splitmix(x):
    z = (x + 0x9E3779B97F4A7C15) % WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def draws(key, channels):
    """`key` is (seed, layer, step, sample, position)."""
    state = 0
    for part in key:
        state = splitmix(state ^ part)
    return [splitmix(state ^ j) >> 11 for j in channels]


def mask(keys, width, k=None, p=None, antithetic=False):
    rows = []
    for seed, layer, step, *token in keys:
        u = draws((seed, layer, step // 2 if antithetic else step, *token), range(width))
        u = [2**53 - 1 - x for x in u] if antithetic and step % 2 else u
        least = sorted(u)[-k] if k else math.floor(p * 2**53)
        rows.append([x >= least for x in u])
    return torch.tensor(rows, dtype=torch.float32)


def apply(h, keys, q=None, *, name, **options):
    """What a codec with these settings makes of the rows `h`."""
    return {"mask": _mask, "powersgd": _powersgd, "frlr": _frlr}[name](h, keys, q, **options)


def _mask(h, keys, _, p=0.95, exact_k=True, antithetic=False, rescale="constant"):
    width = h.shape[1]
    k = round((1 - p) * width) if exact_k else None
    kept = mask(keys, width, k, p, antithetic) * h
    if rescale == "rms_match":
        whole, part = ((x.square().mean(1, keepdim=True) + 1e-8).sqrt() for x in (h, kept))
        return (whole / part).detach() * kept
    return kept if rescale == "none" else kept * (width / k if k else 1 / (1 - p))


def _powersgd(h, _, q, rank):
    return h @ q @ q.T


def _frlr(h, keys, q, rank, k, unbiased=False):
    low, cap = h @ q @ q.T, h.shape[1] / k
    kept = mask(keys, h.shape[1], k) * (h - low)
    ratio = (h - low).norm(dim=1, keepdim=True) / kept.norm(dim=1, keepdim=True).clamp_min(1e-8)
    return low + (cap if unbiased else ratio.clamp_max(cap).detach()) * kept


def gram_schmidt(columns):
    found = []
    for column in columns.double().T:
        for earlier in found:
            column = column - (column @ earlier) * earlier
        found.append(column / column.norm())
    return torch.stack(found, 1).float()
