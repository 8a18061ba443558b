"""An actor that can also tell which distribution it draws from, as importance weights and the trust region need."""

import numpy as np
import torch as th

from sb3_trust.acer.networks import Networks
from sb3_trust.acer.policies import ACERPolicy, actor_outputs, split_features
from sb3_trust.core.acting import Actor, NumpyActor
from sb3_trust.ops.observations import Obs, map_obs


class RecordingActor(Actor):
    """It outlasts a rollout, because ACER's are short. Call ``refresh`` whenever a user's code may have run."""

    def __init__(self, policy: ACERPolicy, fast_path: bool) -> None:
        self.policy = policy
        #: The observations as the policy saw them, which ``VecNormalize``'s later statistics would not give back.
        self.seen: list[Obs] = []
        super().__init__(policy, fast_path)

    def _choose_route(self) -> None:
        super()._choose_route()
        self.networks = Networks.of(self.policy) if isinstance(self.route, NumpyActor) else None

    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        self.seen.append(map_obs(np.array, obs))
        return self.route(obs, masks)

    def set_training_mode(self, mode: bool) -> None:
        # Stock layers behave alike in both modes, and switching takes as long as several steps.
        if self.networks is None:
            self.policy.set_training_mode(mode)

    def outputs(self, obs: Obs) -> th.Tensor:
        """The logits, or the means followed by the log standard deviations, with no gradient."""
        if self.networks is None:
            with th.no_grad():
                return actor_outputs(self.policy, split_features(self.policy, obs)[0])
        return th.from_numpy(self.networks.actor_outputs(self.networks.encode(obs)))
