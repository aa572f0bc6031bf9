import torch

from burnish.inference.sampling import draw, open_stream


def streams(count):
    return [open_stream((0, n)) for n in range(count)]


def test_tokens_come_at_their_probabilities():
    probs, count = torch.tensor([0.3, 0, 0.05, 0.2, 0, 0, 0, 0, 0.01, 0.04, 0.4]), 20_000
    drawn = draw(probs.expand(count, -1), streams(count)).bincount(minlength=len(probs))
    deviations = (count * probs * (1 - probs)).sqrt()
    assert ((drawn - count * probs).abs() <= 4 * deviations).all()


def test_rounding_noise_does_not_change_the_tokens():
    torch.manual_seed(0)
    logits = (3 * torch.randn(50_000)).expand(400, -1)
    noisy = logits + 1e-4 * torch.randn(400, 50_000)
    first, second = (draw(x.softmax(-1), streams(400)) for x in (logits, noisy))
    assert len(first.unique()) > 100
    assert torch.equal(first, second)


def test_keys_that_differ_only_by_trailing_zeros_differ():
    assert open_stream((1, 2)).random() != open_stream((1, 2, 0)).random()
