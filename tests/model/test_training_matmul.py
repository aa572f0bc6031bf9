"""The learner's matmuls, on each path that some CPU uses by default."""

import pytest
import torch
from torch import nn

from burnish.model import hf_layers, training_matmul
from tests.support import stock
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock


@pytest.mark.parametrize("shape", [(2, 9, 7), (1, 7), (7,), (0, 7)], ids=str)
def test_a_linear_layer_has_the_stock_output_and_gradients(monkeypatch, shape):
    monkeypatch.setattr(training_matmul, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    layer, x = nn.Linear(7, 5), torch.randn(shape, requires_grad=True)

    def run():
        y = layer(x).relu_()
        return stock.flat([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])

    with hf_layers.override_forwards(training_matmul.onednn_forwards(layer)):
        ours = run()
    torch.testing.assert_close(ours, run())


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("reuse_tokens", [0, None])
def test_a_step_has_the_stock_gradient(train, tiny_model, monkeypatch, onednn, reuse_tokens):
    monkeypatch.setattr(training_matmul, "prefers_onednn", lambda: onednn)
    monkeypatch.setattr("burnish.model.head._VOCABULARY_PER_SLICE", {"cpu": 7})
    run = train({"rollout.reuse_tokens": reuse_tokens}, train=ONE_SGD_STEP)
    assert_step_is_stock(tiny_model(), run)


@pytest.mark.parametrize("emulates", [True, False])
def test_a_bfloat16_product_is_rounded_once(monkeypatch, emulates):
    monkeypatch.setattr(training_matmul, "lacks_16_bit_matmul", lambda _: emulates)
    torch.manual_seed(0)
    left, right = torch.randint(-50, 50, (9, 20)), torch.randint(-50, 50, (20, 7))
    with torch.autocast("cpu", torch.bfloat16):
        product = training_matmul.multiply(left.bfloat16(), right.float())
    assert torch.equal(product, (left @ right).bfloat16())
