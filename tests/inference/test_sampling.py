import torch

from burnish.inference.sampling import make_rng, sample_categorical


def make_rngs(count):
    return [make_rng((0, n)) for n in range(count)]


def test_token_frequencies_match_their_probabilities():
    probs, count = torch.tensor([0.3, 0, 0.05, 0.2, 0, 0, 0, 0, 0.01, 0.04, 0.4]), 20_000
    counts = sample_categorical(probs.expand(count, -1), make_rngs(count)).bincount(
        minlength=len(probs)
    )
    deviations = (count * probs * (1 - probs)).sqrt()
    assert ((counts - count * probs).abs() <= 4 * deviations).all()


def test_rounding_noise_does_not_change_the_tokens():
    torch.manual_seed(0)
    logits = (3 * torch.randn(50_000)).expand(400, -1)
    noisy = logits + 1e-4 * torch.randn(400, 50_000)
    first, second = (sample_categorical(x.softmax(-1), make_rngs(400)) for x in (logits, noisy))
    assert len(first.unique()) > 100
    assert torch.equal(first, second)


def test_keys_that_differ_only_by_trailing_zeros_differ():
    assert make_rng((1, 2)).random() != make_rng((1, 2, 0)).random()
