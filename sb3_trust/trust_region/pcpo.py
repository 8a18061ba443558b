"""Projection-based Constrained Policy Optimization (Yang et al. 2020)."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.core.constructors import arguments
from sb3_trust.core.costs import CostLimit
from sb3_trust.core.hyperparameters import Rule, one_of
from sb3_trust.ops.constrained_step import Step, natural_step, projected_step
from sb3_trust.trust_region.cpo import CPO
from sb3_trust.trust_region.local_model import LocalModel


class PCPO(CPO):
    """Take TRPO's step, then project it onto the constraints.

    The arguments not listed here are those of :class:`CPO`.

    :param projection: the distance that the projection minimises: ``"kl"``, or ``"l2"`` in the weights
    """

    _rules: ClassVar[dict[str, Rule]] = {"projection": one_of("kl", "l2")}

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 256,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float | None = None,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float | None = None,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        projection: str = "kl",
        cost_limit: CostLimit | None = None,
        cost_margin: float | str = "auto",
        cost_feedback: float = 0.1,
        cost_gamma: float | None = None,
        cost_gae_lambda: float | None = None,
        min_std: float | Schedule = 0.0,
        joint_kl: bool = False,
        fast_path: bool = True,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        self.projection = projection
        super().__init__(**arguments(locals(), without=("projection",)))

    def _solve(self, model: LocalModel, basis: np.ndarray, gradients: np.ndarray, c: np.ndarray) -> Step:
        free = natural_step(gradients[0], self._radius)
        if self.projection == "kl":
            step = projected_step(free, gradients[1:], c)
        else:
            step = projected_step(free @ basis, model.gradients[1:].cpu().double().numpy(), c)
        if step is None:  # the constraints contradict each other, and CPO's recovery step is all there is
            return super()._solve(model, basis, gradients, c)
        if self.projection == "kl":
            vector, length = step.vector @ basis, float(np.linalg.norm(step.vector))
        else:
            vector, row = step.vector, th.as_tensor(step.vector[None]).to(model.gradients)
            length = math.sqrt(max((row * self._curvature(model, row)).sum().item(), 0.0))
        # Far from the limit, the projection can lie further outside the trust region than the line search reaches.
        return Step(vector * self._radius / max(length, self._radius), step.case)
