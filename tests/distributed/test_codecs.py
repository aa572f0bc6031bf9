"""Each codec, with separate sender and receiver objects, compared with its formula."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.codecs.boundary_hook import make_boundary_codec
from burnish.codecs.lowrank import Basis
from burnish.codecs.random_stream import RandomStreamKey
from burnish.config.codec import CodecConfig
from tests.support import formulas

CPU = torch.device("cpu")


def key_of(rows, step=1, layer=3, seed=0):
    return RandomStreamKey(seed, layer, step, torch.arange(rows) // 3, torch.arange(rows) % 3)


def listed(key):
    return [(*key[:3], *token) for token in zip(*(x.tolist() for x in key[3:]), strict=True)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def q_of(width, rank):
    return Basis(0, 3, width, rank, CPU).q


def round_trip(h, key=None, gradient=None, q=None, **settings):
    """Send `h` forward and a gradient back. Returns both as decoded, and their payload sizes."""
    config, key = CodecConfig(**settings), key or key_of(len(h))
    q = q_of(h.shape[1], config.rank) if q is None and config.low_rank else q
    ends, found, sizes = [make_boundary_codec(config, key, h.shape[1], q) for _ in range(2)], [], []
    for direction, values in (("forward", h), ("backward", h if gradient is None else gradient)):
        payload = ends[0].encode(values, direction)
        assert (payload.dtype, payload.shape) == (torch.uint8, (ends[1].size(direction),))
        found.append(ends[1].decode(payload.clone(), direction))
        sizes.append(len(payload))
        ends.reverse()
    return *found, sizes


def kept(step, rows=200, width=64, **settings):
    return round_trip(torch.ones(rows, width), key_of(rows, step), name="mask", **settings)[0] != 0


def test_random_numbers_match_a_known_vector():
    key = RandomStreamKey(0, 3, 1, torch.tensor([7]), torch.tensor([5]))
    assert key.random_ints(range(1)).item() == 6971948120298700
    arrived = round_trip(torch.ones(1, 16), key, name="mask", p=0.75)[0]
    assert arrived[0].nonzero().flatten().tolist() == [0, 6, 12, 15]


@given(st.integers(0, 2**64 - 1), st.tuples(*[st.integers(0, 2**40)] * 4))
def test_the_stream_is_splitmix64(seed, rest):
    key = RandomStreamKey(seed, *rest[:2], *(torch.tensor([x]) for x in rest[2:]))
    assert key.random_ints(range(5, 9)).tolist() == [formulas.draws((seed, *rest), range(5, 9))]


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"name": "mask", "p": 0.6, "exact_k": exact, "rescale": rescale}
            for exact in (True, False)
            for rescale in ("none", "constant", "rms_match")
        ),
        {"name": "mask", "p": 0.6, "antithetic": True},
        {"name": "mask", "p": 0.6, "antithetic": True, "exact_k": False},
        {"name": "powersgd", "rank": 5},
        {"name": "frlr", "rank": 5, "k": 3},
        {"name": "frlr", "rank": 5, "k": 3, "unbiased": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("step", [4, 5])
def test_forward_is_the_formula_and_backward_is_its_autograd(settings, step):
    h, gradient, key = noise(12, 23).requires_grad_(), noise(12, 23, seed=1), key_of(12, step)
    expected = formulas.apply(h, listed(key), q_of(23, 5), **settings)
    forward, backward, _ = round_trip(h.detach(), key, gradient, **settings)
    torch.testing.assert_close(forward, expected)
    torch.testing.assert_close(backward, torch.autograd.grad(expected, h, gradient)[0])


@pytest.mark.parametrize(
    ("settings", "forward", "backward"),
    [
        ({"name": "frlr"}, 4 * 77, 4 * 76),
        ({"name": "frlr", "unbiased": True}, 4 * 76, 4 * 76),
        ({"name": "mask"}, 4 * 77, 4 * 77),
        ({"name": "mask", "rescale": "rms_match"}, 4 * 78, 4 * 77),
        ({"name": "powersgd"}, 4 * 32, 4 * 32),
        ({"name": "rotation"}, 4 + 4 * 4 + 7 * 64, 4 + 7 * 28),
        ({"name": "quant"}, 1536 + 4 * 24, 1536 + 4 * 24),
        ({"name": "quant", "bits": 4}, 768 + 4 * 24, 768 + 4 * 24),
    ],
    ids=str,
)
def test_bytes_per_token_at_hidden_size_1536(settings, forward, backward):
    assert round_trip(noise(3, 1536), **settings)[2] == [3 * forward, 3 * backward]
    hidden, gradient, sizes = round_trip(noise(0, 1536), **settings)
    assert (hidden.shape, gradient.shape, sizes) == ((0, 1536), (0, 1536), [0, 0])


def test_exactly_k_are_kept_whatever_the_values():
    places = kept(1, p=0.9)
    assert places.sum(1).tolist() == [6] * 200
    for h in (torch.zeros(200, 64), noise(200, 64).exp() ** 9, torch.arange(64.0).repeat(200, 1)):
        forward, backward, sizes = round_trip(h, gradient=torch.ones_like(h), name="mask", p=0.9)
        assert torch.equal(backward != 0, places)
        assert not forward[~places].any()
        assert sizes == [4 * 6 * 200] * 2


def test_a_bernoulli_mask_may_keep_nothing():
    forward, backward, sizes = round_trip(torch.ones(1, 4), name="mask", p=0.999, exact_k=False)
    assert (forward.any(), backward.any(), sizes) == (False, False, [0, 0])


@pytest.mark.parametrize("part", RandomStreamKey._fields)
def test_each_part_of_the_key_gives_a_fresh_mask(part):
    key = key_of(400)
    keys = key, key._replace(**{part: getattr(key, part) + 1000})
    first, second = (round_trip(torch.ones(400, 64), x, name="mask", p=0.75)[0] != 0 for x in keys)
    assert (first & second).float().mean() == pytest.approx(0.25**2, abs=0.005)


@pytest.mark.parametrize("exact_k", [True, False])
@pytest.mark.parametrize("p", [0.5, 0.875])
def test_an_antithetic_pair_is_disjoint_at_the_same_rate(exact_k, p):
    masks = [kept(step, p=p, exact_k=exact_k, antithetic=True) for step in (6, 7, 8)]
    assert not (masks[0] & masks[1]).any()
    assert [x.float().mean() for x in masks] == pytest.approx([1 - p] * 3, abs=0.012)
    assert (masks[1] & masks[2]).float().mean() == pytest.approx((1 - p) ** 2, abs=0.012)


def test_each_boundary_has_its_own_p_and_gain():
    settings = {"name": "mask", "layers": [2, 3], "p_by_boundary": [0.5, 0.875]}
    for layer, k in ((2, 8), (3, 2)):
        arrived = round_trip(torch.ones(1, 16), key_of(1, layer=layer), **settings)[0]
        assert arrived[arrived != 0].tolist() == [16 / k] * k


def test_gamma_is_capped_and_otherwise_restores_the_length():
    q, settings = torch.eye(16)[:, :1], {"name": "frlr", "rank": 1, "k": 4}
    # This key keeps channels 0, 6, 12 and 15.
    key = RandomStreamKey(0, 3, 1, torch.tensor([7, 7]), torch.tensor([5, 5]))
    h = torch.zeros(2, 16)
    h[:, 6], h[:, 7] = torch.tensor([3.0, 0.01]), 4
    forward, backward, _ = round_trip(h, key, torch.ones(2, 16), q, **settings)
    assert forward[:, 6].tolist() == pytest.approx([5, 0.04])
    assert backward[:, 6].tolist() == pytest.approx([5 / 3, 4])
    assert not backward[:, 7].any()  # which gamma depends on


@pytest.mark.parametrize(
    ("settings", "unbiased"),
    [
        ({"name": "mask", "p": 0.7}, True),
        ({"name": "mask", "p": 0.7, "exact_k": False}, True),
        ({"name": "frlr", "rank": 2, "k": 3, "unbiased": True}, True),
        ({"name": "quant", "bits": 4}, True),
        ({"name": "quant", "bits": 8}, True),
        ({"name": "mask", "p": 0.7, "rescale": "rms_match"}, False),
        ({"name": "frlr", "rank": 2, "k": 3}, False),
    ],
    ids=str,
)
def test_which_codecs_are_unbiased(settings, unbiased):
    """Unbiased means within five standard errors, in every channel and in both directions."""
    h, count = noise(1, 11), 40_000
    for arrived in round_trip(h.repeat(count, 1), **settings)[:2]:
        gaps = (arrived.double().mean(0) - h[0]).abs()
        assert (gaps < 5 * arrived.std(0) / count**0.5 + 1e-6).all() == unbiased


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "powersgd", "rank": 16},
        {"name": "frlr", "rank": 16, "k": 2},
        {"name": "mask", "p": 0},
    ],
    ids=str,
)
def test_full_rank_recovers_h(settings):
    for arrived in round_trip(noise(9, 16), **settings)[:2]:
        torch.testing.assert_close(arrived, noise(9, 16))


@pytest.mark.parametrize(
    ("direction", "outliers", "levels"),
    [(0, 2, [-1.686, -0.843, 0, 0.843, 1.686]), (1, 0, [-0.798, 0.798])],
    ids=["forward", "backward"],
)
def test_rotation_matches_its_formula_with_an_explicit_matrix(direction, outliers, levels):
    width, levels = 59, torch.tensor(levels)  # In both directions, this takes several words.
    h, counting = noise(6, width) * torch.arange(width), torch.arange(width, dtype=torch.float64)
    angles = counting[:, None] * counting * 2 * torch.pi / width
    hartley = ((angles.cos() + angles.sin()) / width**0.5).float()
    arrived = round_trip(h, name="rotation", outliers=2)[direction]
    channels = range(direction * width, (direction + 1) * width)
    for row, key, result in zip(h, listed(key_of(6)), arrived, strict=True):
        signs = torch.tensor([1 if u >= 2**52 else -1 for u in formulas.draws(key, channels)])
        is_outlier = row.abs() > row.abs().sort().values[-1 - outliers]
        z = hartley @ (signs * row * ~is_outlier)
        q = levels[(z[:, None] / z.norm() * width**0.5 - levels).abs().argmin(1)]
        rest = signs * (hartley @ q) * (z @ z) / (z @ q)
        expected = torch.where(is_outlier, row.bfloat16().float(), rest)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_rotation_error_is_that_of_optimal_levels_even_beside_a_huge_channel(scale):
    """Max (1960) gives squared errors of d = 0.0822 and 0.3634. Rescaling makes d / (1 - d)."""
    h, gradient = noise(200, 576), noise(200, 576, seed=1)
    h[:, 7] = 1e4
    found = round_trip(h * scale, gradient=gradient * scale, name="rotation", outliers=1)
    forward, backward = found[0] / scale - h, found[1] / scale - gradient
    assert (forward[:, 7].abs() < 1e4 / 256).all()
    assert forward[:, 8:].square().mean() == pytest.approx(0.0822 / 0.9178, abs=0.002)
    assert backward.square().mean() == pytest.approx(0.3634 / 0.6366, abs=0.01)


def test_an_outlier_may_be_in_a_channel_past_the_range_of_int16():
    h = noise(1, 40_000)
    h[0, 39_999] = 1024
    assert round_trip(h, name="rotation")[0][0, 39_999] == 1024


def test_rotation_keeps_zeros_and_does_not_hide_a_nan():
    h = torch.zeros(3, 16)
    h[1, 3], h[2] = torch.inf, torch.nan
    for arrived in round_trip(h, name="rotation")[:2]:
        assert not arrived[0].any()
        assert arrived.isfinite().all(1).tolist() == [True, False, False]


@pytest.mark.parametrize("bits", [8, 4])
def test_rounding_is_keyed_and_by_block(bits):
    h = noise(6, 11) * torch.tensor([1.0] * 4 + [1000.0] * 4 + [0.0] * 3)
    scales = torch.cat([x.abs().amax(1, True).expand_as(x) for x in h.split(4, 1)], 1)
    scales /= 2 ** (bits - 1) - 1
    found = round_trip(h, name="quant", bits=bits, block=4)[:2]
    for arrived, channels in zip(found, (range(11), range(11, 22)), strict=True):
        u = torch.tensor([formulas.draws(key, channels) for key in listed(key_of(6))]) / 2**53
        torch.testing.assert_close(arrived, ((h / scales + u).floor() * scales).nan_to_num())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_does_not_hide_an_overflow(value):
    assert not round_trip(torch.tensor([[1, value]]), name="quant")[1].isfinite().all()


def test_the_first_basis_is_orthonormal_and_seeded():
    first, *others = (Basis(*key, 24, 6, CPU).q for key in ((0, 3), (0, 3), (1, 3), (0, 4)))
    torch.testing.assert_close(first.T @ first, torch.eye(6))
    assert [torch.equal(first, other) for other in others] == [True, False, False]


def refreshed(*updates):
    basis = Basis(0, 3, 24, 6, CPU)
    for rows in updates:
        basis.observe(rows, torch.ones(len(rows)))
        basis.reduce_sketch(lambda own: own)
    basis.refresh()
    assert not basis.sketch.any()
    return basis.q


def test_a_refresh_is_a_power_iteration_over_all_updates():
    rows = noise(50, 24)
    expected = formulas.gram_schmidt(rows.T @ rows @ q_of(24, 6))
    torch.testing.assert_close(refreshed(rows[:20], rows[20:]), expected)


def test_a_rank_deficient_sketch_still_gives_an_orthonormal_basis():
    rows = noise(2, 24)
    q = refreshed(rows)
    torch.testing.assert_close(q.T @ q, torch.eye(6))
    torch.testing.assert_close(rows @ q @ q.T, rows)
    torch.testing.assert_close(refreshed(3 * rows), q)  # so they are not made of rounding errors


def test_an_empty_or_overflowing_window_leaves_the_basis_unchanged():
    assert torch.equal(refreshed(), q_of(24, 6))
    assert torch.equal(refreshed(torch.full((1, 24), torch.inf)), q_of(24, 6))
