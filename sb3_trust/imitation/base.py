"""What every imitation algorithm does with its demonstrations."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.demos import load_demonstrations
from sb3_trust.demos.expert import ExpertSteps


def checksum(policy: nn.Module) -> float:
    """A number that changes whenever someone trains the policy or loads weights into it."""
    return float(sum(weight.numpy(force=True).sum(dtype=np.float64) for weight in policy.parameters()))


class ImitationAlgorithm(TrustAlgorithm):
    """Takes demonstrations, checks them against the env, and keeps them out of the saved model.

    List it before the class that supplies the training loop, and assign ``self.demonstrations`` in ``__init__``.
    ``load(path, env, demonstrations=...)`` assigns the same attribute.
    """

    #: Whatever `load_demonstrations` takes; once the model is set up, a `Demonstrations` or None.
    demonstrations: Any = None
    _expert: ExpertSteps | None = None
    _earns_rewards = False

    def set_demonstrations(self, demonstrations: Any) -> None:
        """Imitate other demonstrations from now on. If they do not fit the env, the earlier ones stay.

        :param demonstrations: whatever `load_demonstrations` takes
        """
        demonstrations, expert = load_demonstrations(demonstrations), None
        if self.env is not None:
            expert = ExpertSteps(demonstrations, self.env)
            self._check_expert(expert)
        self.demonstrations, self._expert = demonstrations, expert

    def _check_expert(self, expert: ExpertSteps) -> None:
        """Raise ValueError if this algorithm needs more of the demonstrations than that they fit the env."""

    @property
    def _expert_steps(self) -> ExpertSteps:
        """The demonstrations, as the present env would show them."""
        if self.demonstrations is None:
            raise ValueError(
                f"{self._algorithm_name()} has no demonstrations, and a saved model does not hold them. Pass "
                "demonstrations=... to the constructor or to load(path, env, demonstrations=...), "
                "or call set_demonstrations()."
            )
        expert = self._expert
        if expert is None or expert.demonstrations is not self.demonstrations or expert.env is not self.env:
            self.set_demonstrations(self.demonstrations)
        assert self._expert is not None
        return self._expert

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.demonstrations is not None:
            self.set_demonstrations(self.demonstrations)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._expert = None

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._require_expert()
        return super()._setup_learn(*args, **kwargs)

    def _require_expert(self) -> None:
        """Raise ValueError unless there is an expert to learn from."""
        self._check_expert(self._expert_steps)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demonstrations", "_expert"]
