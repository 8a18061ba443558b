"""Start an actor as the clone of demonstrations."""

import math
from typing import Any

import numpy as np
import torch as th
from torch.nn import functional

from sb3_trust.core.demo_replay import batches_at_once, mixed_batches
from sb3_trust.core.replay import ReplayBatch
from sb3_trust.ops.observations import index_obs
from sb3_trust.sac.networks import CategoricalActor

#: The clone's log standard deviation. Its noise is then under 1% of the actions' range, so it acts as the expert does.
EXACT = -5.0
#: That of the actor which starts to learn. Critics learn what an action is worth only where other actions are tried.
EXPLORING = -1.6
#: Passes over the demonstrations, and the most gradient steps that they may take.
_EPOCHS, _MOST_STEPS = 400, 3000


def clone(model: Any, expert: Any, explores: bool = False) -> None:
    """Fit the model's actor to its buffer of demonstrations, with an optimizer of its own.

    :param explores: loosen the present clone instead
    """
    shown, actor, normalizer = model._demonstration_buffer, model.actor, model.get_vec_normalize_env()
    if not explores:
        if normalizer is not None and normalizer.norm_obs and normalizer.training:
            expert.update_statistics(normalizer)
        for steps in expert.chunks(np.arange(len(expert))):
            model._observe(expert.observations(steps))
    n_steps = min(math.ceil(_EPOCHS * shown.size() / model.batch_size), _MOST_STEPS) // (6 if explores else 1)
    optimizer, most = th.optim.Adam(actor.parameters()), min(batches_at_once(shown, model.batch_size), 25)
    descend = model._descent(optimizer)
    actor.set_training_mode(True)
    for start in range(0, n_steps, most):
        count = min(most, n_steps - start)
        optimizer.param_groups[0]["lr"] = (1e-3 if explores else 3e-3) * (1 - start / n_steps)
        for batch in mixed_batches(shown.sample(count * model.batch_size, normalizer), None, count):
            descend(cloning_loss(actor, batch, explores), "cloning loss")


def imitation_error(actor: Any, batch: ReplayBatch, rows: slice = slice(None)) -> th.Tensor:
    """How far the actor's actions lie from the batch's: their squared distance, or their cross-entropy if Discrete."""
    obs = index_obs(batch.observations, rows)
    if isinstance(actor, CategoricalActor):
        return functional.cross_entropy(actor.logits(obs), batch.actions[rows, 0].long())
    return (actor.get_action_dist_params(obs)[0].tanh() - batch.actions[rows]).square().sum(dim=1).mean()


def cloning_loss(actor: Any, batch: ReplayBatch, explores: bool) -> th.Tensor:
    """The loss that makes a clone, or that loosens a clone so that it explores around the expert's actions.

    The gradient of tanh vanishes at the bounds, so an exploring actor also keeps a little inside them.
    """
    if isinstance(actor, CategoricalActor):
        logits = actor.logits(batch.observations)
        return functional.cross_entropy(logits, batch.actions[:, 0].long(), label_smoothing=0.2 * explores)
    mean, log_std, _ = actor.get_action_dist_params(batch.observations)
    actions = mean.tanh()
    errors = actions.detach() - batch.actions * (0.9 if explores else 1.0)
    # This is the squared error's gradient with a floor under tanh's slope, so that a mean can leave a wrong bound.
    loss = (errors * (actions + 0.05 * mean)).sum(dim=1).mean()
    if actor.use_sde:
        return loss
    return loss + 0.005 * (log_std - (EXPLORING if explores else EXACT)).square().sum(dim=1).mean()
