import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_trust.fast import NumpyMlp, stock_layers


def assert_matches_autograd(mlp, weights, x, y, n_rows):
    slopes = th.randn_like(y[..., :n_rows, :])
    at_input, *expected = th.autograd.grad(y[..., :n_rows, :], [x, *weights], slopes)
    kept, given, found = [], slopes.numpy().copy(), [np.empty(each.shape, np.float32) for each in weights]
    np.testing.assert_allclose(mlp(x.detach().numpy(), kept), y.detach(), atol=1e-5)
    np.testing.assert_allclose(mlp.backward(kept, given, found, to_input=True), at_input[..., :n_rows, :], atol=1e-5)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert (given == slopes.numpy()).all()


@pytest.mark.parametrize("n_rows", [4, 6])
def test_backward_pass_of_a_chain_is_autograds(n_rows):
    th.manual_seed(0)
    chain = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 4), nn.Linear(4, 2), nn.Tanh())
    x = th.randn(6, 3, requires_grad=True)
    assert_matches_autograd(NumpyMlp(stock_layers(chain)), list(chain.parameters()), x, chain(x), n_rows)


@pytest.mark.parametrize("n_rows", [4, 6])
def test_backward_pass_of_a_stack_is_autograds(n_rows):
    th.manual_seed(0)
    shapes = (2, 6, 3), (2, 3, 5), (2, 1, 5), (2, 5, 4), (2, 1, 4)
    x, w1, b1, w2, b2 = (th.randn(shape, requires_grad=True) for shape in shapes)
    mlp = NumpyMlp([(w1, b1, nn.Tanh), (w2, b2, None)])
    assert_matches_autograd(mlp, [w1, b1, w2, b2], x, (x @ w1 + b1).tanh() @ w2 + b2, n_rows)
