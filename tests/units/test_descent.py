"""A step in standardised coordinates is the optimizer's own step on a network that reads standardised inputs."""

import copy

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sb3_trust.fast import StackedMlp, follow
from sb3_trust.ops.coordinates import Frame
from sb3_trust.ops.moments import Moments
from sb3_trust.units.descent import Descent

MEAN, SCALE, UNIT = th.tensor([50.0, -0.02, 0.0]), th.tensor([20.0, 0.01, 1.0]), 30.0
OPTIMIZERS = {
    "adam": lambda weights: th.optim.Adam(weights, lr=0.05, betas=(0.8, 0.9), eps=1e-3),
    "decay": lambda weights: th.optim.Adam(weights, lr=0.05, weight_decay=0.5),
    "sgd": lambda weights: th.optim.SGD(weights, lr=0.05, momentum=0.5),
}


def ends(network):
    if isinstance(network, StackedMlp):
        return network.layers[0], network.layers[-1], MEAN[:, None], SCALE[:, None]
    return tuple(network[0].parameters()), tuple(network[-1].parameters()), MEAN, SCALE


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps_in_raw_units_follow_those_of_a_standardised_twin(optimizer, stacked, fast_path):
    th.manual_seed(0)
    twin = StackedMlp(2, [3, 5, 2], nn.Tanh) if stacked else nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    raw = copy.deepcopy(twin)
    first, last, mean, scale = ends(raw)
    with th.no_grad():
        first[0].div_(scale)
        first[1].sub_((MEAN @ first[0])[:, None] if stacked else first[0] @ MEAN)
        last[0].mul_(UNIT), last[1].mul_(UNIT)
    frames = [Frame(*first, 1 / scale, None, mean), Frame(*last, UNIT, UNIT, None)]
    descent = Descent(OPTIMIZERS[optimizer](raw.parameters()), frames, fast_path, max_norm=0.7, max_value=0.4)
    theirs, z, goals = OPTIMIZERS[optimizer](twin.parameters()), th.randn(16, 3), th.randn(16, 2)
    start = twin(z).detach()
    for _ in range(6):
        descent((raw(MEAN + SCALE * z) / UNIT - goals).square().mean())
        theirs.zero_grad()
        (twin(z) - goals).square().mean().backward()
        nn.utils.clip_grad_value_(twin.parameters(), 0.4)
        nn.utils.clip_grad_norm_(twin.parameters(), 0.7)
        theirs.step()
    assert (descent._adam is not None) == (optimizer == "adam")
    assert th.allclose(raw(MEAN + SCALE * z) / UNIT, twin(z), atol=1e-4) and not th.allclose(twin(z), start, atol=1e-2)


def test_a_hook_or_a_scheduler_sees_every_step():
    weight, calls = nn.Parameter(th.ones(3)), []
    hooked, scheduled = th.optim.Adam([weight]), th.optim.Adam([weight])
    hooked.register_step_post_hook(lambda *_: calls.append("hook"))
    step = scheduled.step
    scheduled.step = lambda: calls.append("patch") or step()
    for optimizer in (hooked, scheduled):
        for _ in range(3):
            Descent(optimizer)(weight.square().sum())
    assert calls == 3 * ["hook"] + 3 * ["patch"]


def test_a_gradient_that_is_not_finite_moves_nothing():
    weight = nn.Parameter(th.zeros(2))
    with pytest.raises(ValueError, match="gradient of the actor's loss"):
        Descent(th.optim.Adam([weight]))(weight.sqrt().sum(), "actor's loss")
    assert not weight.any()


def test_a_follower_moves_part_of_the_way_and_copies_buffers():
    leader = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    follower = copy.deepcopy(leader)
    nn.init.zeros_(follower[0].weight)
    leader(th.randn(4, 2))
    follow(follower, leader, 0.25)
    assert th.allclose(follower[0].weight, leader[0].weight / 4)
    assert follower[1].running_mean.equal(leader[1].running_mean) and leader[1].running_mean.any()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 49), st.floats(-1e4, 1e4), st.floats(1e-1, 1e3))
def test_merged_moments_are_those_of_all_the_rows(seed, split, offset, scale):
    rows = offset + scale * np.random.default_rng(seed).standard_normal((50, 2))
    merged = Moments.of(rows[:split]).merged(Moments.of(rows[split:]))
    assert merged.mean == pytest.approx(rows.mean(axis=0)) and merged.scale == pytest.approx(rows.std(axis=0))


def test_a_rare_value_lies_within_ten_scales_and_rounding_is_no_variation():
    rows = np.tile([0.0, 5000.0], (10_000, 1))
    rows[0] = 1, 5000.001
    assert Moments.of(rows).scale == pytest.approx([0.1, 0], abs=1e-4)
