"""The warm start: fit a model's policy to demonstrated actions before it learns in any other way."""

from collections.abc import Callable, Iterable

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate

from sb3_trust._guards import restored_on_error
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.demos.expert import ExpertSteps


def observe_expert(model: TrustAlgorithm, expert: ExpertSteps) -> None:
    """Let the model's ``auto_scale`` take in the demonstrated observations, once."""
    if not expert.is_observed:
        for steps in expert.chunks(np.arange(len(expert))):
            model._scaling.note(expert.observations(steps))
        model._scaling.update(model._scaled_layers())
        expert.is_observed = True


def clone(
    model: TrustAlgorithm,
    expert: ExpertSteps,
    loss: Callable[[np.ndarray], th.Tensor],
    weights: Iterable[th.Tensor],
    n_batches: int,
    batch_size: int,
    rate: float = 3e-3,
    max_norm: float | None = None,
) -> None:
    """Descend a loss on random batches of the expert's steps. The model's own optimizers are left as they are.

    :param loss: maps an array of step numbers to a scalar
    :param rate: Adam's. It falls to 0 over the second half, since the gradient's noise does not shrink by itself.
    """
    normalizer, weights = model.get_vec_normalize_env(), list(weights)
    if normalizer is not None and normalizer.norm_obs and normalizer.training and not expert.is_observed:
        expert.update_statistics(normalizer)
    observe_expert(model, expert)
    optimizer = th.optim.Adam(weights)
    descend = model._descent(optimizer, max_norm)
    with restored_on_error(weights):
        for done in range(n_batches):
            update_learning_rate(optimizer, rate * min(2 * (1 - done / n_batches), 1))
            descend(loss(np.random.randint(len(expert), size=batch_size)), "cloning loss")
