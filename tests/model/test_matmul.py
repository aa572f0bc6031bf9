"""The learner's matmuls on oneDNN, which only some CPUs use by default."""

import pytest
import torch
from torch import nn

from burnish.model import hf_layers, matmul
from tests.support import stock
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock


@pytest.mark.parametrize("shape", [(2, 9, 7), (1, 7), (7,), (0, 7)], ids=str)
def test_a_linear_layer_has_the_stock_output_and_gradients(monkeypatch, shape):
    monkeypatch.setattr(matmul, "trains_on_onednn", lambda: True)
    torch.manual_seed(0)
    layer, x = nn.Linear(7, 5), torch.randn(shape, requires_grad=True)

    def run():
        y = layer(x).relu_()
        return stock.flat([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])

    with hf_layers.override_forwards(matmul.onednn_forwards(layer)):
        ours = run()
    torch.testing.assert_close(ours, run())


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("reuse_tokens", [0, None])
def test_a_step_has_the_stock_gradient(train, tiny_model, monkeypatch, onednn, reuse_tokens):
    monkeypatch.setattr(matmul, "trains_on_onednn", lambda: onednn)
    monkeypatch.setattr("burnish.model.head._VOCABULARY_PER_SLICE", {"cpu": 7})
    run = train({"rollout.reuse_tokens": reuse_tokens}, train=ONE_SGD_STEP)
    assert_step_is_stock(tiny_model(), run)
