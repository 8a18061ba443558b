"""Start an actor as the clone of demonstrations."""

import math
from typing import Any

import numpy as np
import torch as th
from torch.nn import functional

from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.replay import ReplayBatch
from sb3_trust.demos.cloning import clone
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.ops.observations import Obs, index_obs, obs_to_torch
from sb3_trust.sac.networks import CategoricalActor

#: The clone's log standard deviation. Its noise is then under 1% of the actions' range, so it acts as the expert does.
EXACT = -5.0
#: That of the actor which starts to learn. Critics learn what an action is worth only where other actions are tried.
EXPLORING = -1.6
#: Passes over the demonstrations, and the most gradient steps that they may take.
_EPOCHS, _MOST_STEPS, _BATCH_SIZE = 400, 3000, 128


def clone_actor(model: TrustAlgorithm, expert: ExpertSteps, explores: bool = False) -> None:
    """Fit the model's actor to the expert's actions.

    :param explores: loosen the present clone instead
    """
    actor: Any = model.policy.actor
    scaled = model.policy.scale_action(expert.actions) if model.policy.squash_output else expert.actions
    actions = th.as_tensor(scaled.reshape(len(expert), -1), dtype=th.float32, device=model.device)

    def loss(steps: np.ndarray) -> th.Tensor:
        return cloning_loss(actor, obs_to_torch(expert.observations(steps), model.device), actions[steps], explores)

    n_batches = min(math.ceil(_EPOCHS * len(expert) / _BATCH_SIZE), _MOST_STEPS) // (6 if explores else 1)
    actor.set_training_mode(True)
    clone(model, expert, loss, actor.parameters(), n_batches, _BATCH_SIZE, rate=1e-3 if explores else 3e-3)


def imitation_error(actor: Any, batch: ReplayBatch, rows: slice = slice(None)) -> th.Tensor:
    """How far the actor's actions lie from the batch's: their squared distance, or their cross-entropy if Discrete."""
    obs = index_obs(batch.observations, rows)
    if isinstance(actor, CategoricalActor):
        return functional.cross_entropy(actor.logits(obs), batch.actions[rows, 0].long())
    return (actor.get_action_dist_params(obs)[0].tanh() - batch.actions[rows]).square().sum(dim=1).mean()


def cloning_loss(actor: Any, obs: Obs, shown: th.Tensor, explores: bool) -> th.Tensor:
    """The loss that makes a clone, or that loosens a clone so that it explores around the expert's actions.

    The gradient of tanh vanishes at the bounds, so an exploring actor also keeps a little inside them.
    """
    if isinstance(actor, CategoricalActor):
        return functional.cross_entropy(actor.logits(obs), shown[:, 0].long(), label_smoothing=0.2 * explores)
    mean, log_std, _ = actor.get_action_dist_params(obs)
    actions = mean.tanh()
    errors = actions.detach() - shown * (0.9 if explores else 1.0)
    # This is the squared error's gradient with a floor under tanh's slope, so that a mean can leave a wrong bound.
    loss = (errors * (actions + 0.05 * mean)).sum(dim=1).mean()
    if actor.use_sde:
        return loss
    return loss + 0.005 * (log_std - (EXPLORING if explores else EXACT)).square().sum(dim=1).mean()
