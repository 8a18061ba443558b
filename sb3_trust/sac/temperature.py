"""The weight α of the entropy, fixed or learnt."""

import math
from statistics import fmean
from typing import Any

import torch as th
from gymnasium import spaces

from sb3_trust.core.hyperparameters import NON_NEGATIVE, Rule
from sb3_trust.sac import schedules
from sb3_trust.units.descent import Descent

#: Where a learnt temperature starts, and its bounds, in the reward's unit. A target that is out of reach would
#: otherwise drive it to where it cannot return from.
_START, _BOUNDS = 0.1, (1e-8, 1e3)


def _is_auto(value: Any) -> bool:
    name, _, start = str(value).partition("_")
    try:
        return name == "auto" and 0 < float(start or 1) < math.inf
    except ValueError:
        return False


ENT_COEF = NON_NEGATIVE | Rule("'auto', with or without a start as in 'auto_0.1'", _is_auto)


class Temperature:
    """Works on the model's ``log_ent_coef`` or ``ent_coef_tensor``, which keep SB3's meaning and are in raw units."""

    def __init__(self, model: Any) -> None:
        self._model = model
        if self.is_learnt:
            # It takes one step for a whole update, so momentum would only make it lag.
            model.ent_coef_optimizer = th.optim.Adam([model.log_ent_coef], betas=(0.0, 0.99))
            if model.ent_coef == "auto":
                model.log_ent_coef.data.fill_(math.log(_START))

    @property
    def is_learnt(self) -> bool:
        return self._model.log_ent_coef is not None

    @property
    def value(self) -> float:
        return math.exp(self._model.log_ent_coef.item()) if self.is_learnt else self._model.ent_coef_tensor.item()

    @property
    def in_targets(self) -> float:
        """The temperature in the critics' targets.

        A learnt one is left out for Discrete actions, whose entropy is never negative and so would pay the agent for
        staying alive. It is also left out until a first reward has given the values a unit.
        """
        model = self._model
        has_unit = model._units.sizes[0] > 0 or not model.auto_scale or model._reward_source is not None
        return self.value if not self.is_learnt or (has_unit and isinstance(model.action_space, spaces.Box)) else 0.0

    def surplus(self, log_prob: th.Tensor, masks: th.Tensor | None) -> float:
        """By how much a batch's mean entropy exceeds the target."""
        model, target = self._model, self._model.target_entropy
        if target == "auto":
            target = schedules.target_entropy(model._current_progress_remaining, model.action_space, masks)
        return -log_prob.detach().mean().item() - target

    def learn(self, surpluses: list[float]) -> None:
        """Take one step for all of an update's actor steps: down if the entropy was too high."""
        if not self.is_learnt:
            return
        model, surplus = self._model, fmean(surpluses)
        # It has to follow the values' changes of size, so it learns three times as fast as the networks start.
        model.ent_coef_optimizer.param_groups[0]["lr"] = min(3 * float(model.lr_schedule(1)) * len(surpluses), 0.1)
        model.logger.record("train/ent_coef_loss", model.log_ent_coef.item() * surplus)
        model.log_ent_coef.grad = th.full_like(model.log_ent_coef, surplus)
        Descent(model.ent_coef_optimizer, fast_path=model.fast_path).step("temperature's loss")
        if model.auto_scale:
            model.log_ent_coef.data.clamp_(*(math.log(model._units.reward * bound) for bound in _BOUNDS))

    def rescale(self, factor: float) -> None:
        """Follow a change of the reward's unit. A start that the user has given is in raw units already."""
        model = self._model
        if self.is_learnt and (model.ent_coef == "auto" or model._n_updates > 0):
            model.log_ent_coef.data += math.log(factor)
