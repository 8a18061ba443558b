import pytest
import torch as th

from sb3_trust.common.optimizers import fused, take_step


def weights_after(step, hook=None, **settings):
    used, unused = (th.nn.Parameter(th.linspace(-1, 1, 5)) for _ in range(2))
    optimizer = th.optim.Adam([used, unused], lr=0.1, betas=(0.8, 0.9), **settings)
    if hook:
        optimizer.register_step_pre_hook(hook)
    for _ in range(5):
        optimizer.zero_grad()
        used.exp().sum().backward()
        step(optimizer)
    return [*used.tolist(), *unused.tolist(), optimizer.state[used]["step"].item()]


def fast_step(optimizer):
    with fused(optimizer):
        take_step(optimizer)


@pytest.mark.parametrize("settings", [{}, {"eps": 0.1}, {"weight_decay": 0.5}, {"maximize": True}])
def test_a_fast_step_is_the_optimizers_own(settings):
    assert weights_after(fast_step, **settings) == pytest.approx(
        weights_after(th.optim.Adam.step, **settings), abs=1e-6
    )


def test_a_hook_sees_every_step():
    calls = []
    weights_after(fast_step, lambda *_: calls.append(1))
    assert len(calls) == 5
