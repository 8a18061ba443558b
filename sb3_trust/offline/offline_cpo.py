"""CPO in a simulator that is fitted to logs (after Kidambi et al. 2020, and Yu et al. 2020)."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from rich.console import Console
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_trust._alerts import warn
from sb3_trust.constraints import CostLimitWarning
from sb3_trust.core.costs import DEFAULT_LIMIT, CostLimit, declared_limit, limits_by_key
from sb3_trust.core.hyperparameters import NON_NEGATIVE, NONE, POSITIVE_INT, Rule, one_of
from sb3_trust.core.log_keys import record_cost
from sb3_trust.demos import load_demonstrations
from sb3_trust.demos.expert.steps import episode_limit
from sb3_trust.imitation import BC
from sb3_trust.offline.estimate import Estimate
from sb3_trust.offline.judge import rehearse
from sb3_trust.offline.logs import Logs, StepFunction, by_signal, spaces_of
from sb3_trust.offline.plant import Plant
from sb3_trust.offline.search import Search, is_same, weights_of
from sb3_trust.offline.simulator import UNKNOWN, Simulator, SimulatorVecEnv, World
from sb3_trust.offline.state import Learnt
from sb3_trust.trust_region import CPO
from sb3_trust.units.wrappers import wrappers_of

SelfOfflineCPO = TypeVar("SelfOfflineCPO", bound="OfflineCPO")

#: The simulator gives expected rewards and costs, which critics fit quickly, and the search sets the margins.
_CPO_DEFAULTS: dict[str, Any] = {
    "n_steps": 128,
    "n_critic_updates": 4,
    "cg_max_steps": 10,
    "target_kl": 0.02,
    "cost_margin": 0.0,
}
#: Cloning sees this many steps for each square root of the number of rows.
_CLONING_EFFORT = 2000


class OfflineCPO(CPO):
    """Learns from logs alone: it fits a simulator to them, clones them, and runs CPO in the simulator.

    ``learn()`` ends with the best policy that the logs can vouch for, and with their clone if there is none.

    :param policy: ``"MlpPolicy"``, ``"MultiInputPolicy"`` or an ``ActorCriticPolicy`` class
    :param env: lends its spaces, its cost limit and its time limit, and is never stepped or reset. Without it, the
        spaces come from the logs.
    :param demonstrations: the logs: whatever :func:`sb3_trust.demos.load_demonstrations` takes
    :param cost_limit: as for :class:`CPO`, but it bounds the deterministic policy
    :param reward_fn: ``reward_fn(obs, action, next_obs, info)`` replaces the logs' rewards. ``info`` is empty.
    :param cost_fn: the same for the cost, or a dict of such functions by the keys of ``cost_limit``
    :param horizon: the length of an episode, into which longer logs are cut. By default it is the env's time limit,
        or else the length of the longest logged episode.
    :param kwargs: any further arguments of :class:`CPO`, such as ``seed``. ``n_steps`` is 128, for each of 32 envs.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "horizon": POSITIVE_INT | NONE,
        "use_sde": one_of(False),
        "use_masking": one_of(False),
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None = None,
        demonstrations: Any = None,
        cost_limit: CostLimit | None = None,
        reward_fn: StepFunction | None = None,
        cost_fn: StepFunction | Mapping[str, StepFunction] | None = None,
        horizon: int | None = None,
        *,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, cost_limit=cost_limit, _init_setup_model=False, **_CPO_DEFAULTS | kwargs)  # type: ignore[arg-type]
        self.demonstrations, self.horizon = demonstrations, horizon
        self.reward_fn, self.cost_fn = reward_fn, cost_fn
        self._learnt = Learnt()
        self._logs: Logs | None = None
        self._search: Search | None = None
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if self.demonstrations is not None:
            self.demonstrations = load_demonstrations(self.demonstrations)
        if self.env is not None:
            self._borrow(self.env)
        elif not hasattr(self, "observation_space"):
            if self.demonstrations is None:
                raise ValueError("OfflineCPO needs logs: pass demonstrations=")
            self.observation_space, self.action_space = spaces_of(self.demonstrations)
        if self.cost_limit is None:
            warn(f"No cost_limit was given, and no env's metadata has one: using {DEFAULT_LIMIT:g}.")
            self.cost_limit = DEFAULT_LIMIT
        keys = list(limits_by_key(self.cost_limit))
        if UNKNOWN in keys:
            raise ValueError(
                f"cost_limit cannot name {UNKNOWN!r}, under which OfflineCPO counts steps outside the logs"
            )
        functions = by_signal(self.reward_fn, self.cost_fn, keys)
        self._world = World(self.observation_space, self.action_space, keys, functions, self._learnt)
        self.env = SimulatorVecEnv(self._world)
        self.n_envs, self._last_obs = self.env.num_envs, None
        super()._setup_model()
        if self.demonstrations is not None:
            self.set_demonstrations(self.demonstrations)

    def _borrow(self, env: VecEnv) -> None:
        assert isinstance(env.action_space, spaces.Box | spaces.Discrete), (
            f"The algorithm only supports Box and Discrete as action spaces but {env.action_space} was provided"
        )
        space = env.observation_space
        if any(map(is_image_space, space.values() if isinstance(space, spaces.Dict) else [space])):
            raise ValueError("OfflineCPO cannot simulate images. Give it measurements.")
        if unwrap_vec_normalize(env) is not None or wrappers_of(env).shipped is not None:
            raise ValueError(
                "OfflineCPO never runs its env, so VecNormalize, History, Shield and Residual would have no effect. "
                "Pass the env without them."
            )
        if self.cost_limit is None:
            self.cost_limit = declared_limit(env)
        if self.horizon is None and math.isfinite(limit := episode_limit(env)):
            self.horizon = int(limit)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Check that an env has the model's spaces. Training stays in the simulator."""
        check_for_correct_spaces(self._wrap_env(env), self.observation_space, self.action_space)

    def set_demonstrations(self, demonstrations: Any) -> None:
        """Take other logs. The next ``learn()`` fits a new simulator, and starts from their clone."""
        assert self.env is not None
        world, episodes = self._world, load_demonstrations(demonstrations)
        self._logs = Logs(episodes, self.env, world.keys, world.functions, self.horizon)
        self.demonstrations = episodes

    @property
    def cost_limits(self) -> dict[str, float]:
        limits = limits_by_key(self.cost_limit)  # type: ignore[arg-type]
        if set(limits) != set(self._world.keys):
            raise ValueError(f"cost_limit names {list(limits)}, but the simulator has the costs {self._world.keys}")
        return {key: limits[key] for key in self._world.keys}

    def _training_limits(self) -> dict[str, float]:
        return self.cost_limits | {UNKNOWN: math.inf} if self._search is None else self._search.training_limits

    @property
    def estimate(self) -> Estimate | None:
        """What the simulator expects of the policy. It is ``None`` until ``learn()`` has ended."""
        return self._learnt.estimate

    @property
    def simulator(self) -> gym.Env:
        """A new Gymnasium env of the fitted plant. Its metadata has the limits, and one on ``info["unknown"]``."""
        return Simulator(self._world, self.cost_limits)

    def learn(
        self: SelfOfflineCPO,
        total_timesteps: int = 300_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOfflineCPO:
        """Fit the simulator if the logs are new, train in it for ``total_timesteps``, and return the model.

        The arguments are those of :class:`CPO`. However training ends, the policy is then the clone, or one that the
        logs vouch for.
        """
        NON_NEGATIVE.check("total_timesteps", total_timesteps)
        learnt, logs = self._learnt, self._logs
        if logs is not None and (learnt.plant is None or learnt.plant.fingerprint != logs.fingerprint):
            with Console().status("Fitting the simulator to the logs") if progress_bar else nullcontext():
                self._fit_logs(logs)
        if learnt.plant is None or learnt.clone is None:
            raise ValueError("OfflineCPO needs logs: pass demonstrations=, or call set_demonstrations()")
        self._search = search = Search(self.policy, self._world, learnt.clone, self.cost_limits)
        learnt.estimate = None
        if learnt.frontier is not None and is_same(weights_of(self.policy), learnt.clone):
            self.policy.load_state_dict(learnt.frontier)
        try:
            steps = total_timesteps if learnt.plant.varies.all() else 0
            super().learn(steps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        finally:
            self._search, learnt.frontier = None, weights_of(self.policy)
            self.policy.load_state_dict(learnt.clone)
            weights, learnt.estimate = search.conclude(self.cost_limits)
            self.policy.load_state_dict(weights)
        self._report(learnt.estimate)
        return self

    def _fit_logs(self, logs: Logs) -> None:
        rng = np.random.default_rng(np.random.randint(2**31))
        plant = Plant.fit(logs, rng)
        cloner = BC(
            self.policy_class,  # type: ignore[arg-type]
            self.env,
            logs.demonstrations,
            batch_size=128,
            policy_kwargs=self.policy_kwargs,
            device=self.device,
            fast_path=self.fast_path,
            auto_scale=self.auto_scale,
        )
        clone = weights_of(cloner.learn(round(_CLONING_EFFORT * math.sqrt(len(logs.acts)))).policy)
        rehearsed = rehearse(replace(self._world, learnt=Learnt(plant)), logs, cloner.policy, rng)
        self.policy.load_state_dict(clone)
        vars(self._learnt).update(vars(Learnt(replace(plant, rehearsed=rehearsed), clone)))
        self._last_obs = None

    def train(self) -> None:
        super().train()
        costs = self.constraints.estimate.per_episode
        if self._search is not None and (score := self._search.note_update(costs, self.cost_limits)) is not None:
            self.logger.record("offline/reward", score.reward)
            for key, bound in zip([*self._world.keys, UNKNOWN], score.cost_bounds.tolist(), strict=True):
                record_cost(self.logger, "offline/{}_bound", key, bound)

    def _plan_trials(self, n_steps: int) -> None:
        """The search takes their place."""

    def _after_learning(self) -> None:
        """CPO's verdict would concern the last policy, which is seldom the one that is returned."""

    def _report(self, estimate: Estimate) -> None:
        if self.verbose:
            print(estimate)
        if not estimate.improved:
            warn(estimate.reason)
        for key, limit in estimate.limits.items():
            if estimate.cost_bounds[key] > limit:
                warn(
                    f"The logs' clone has a simulated {key!r} of {estimate.costs[key]:.3g} per episode, and may have "
                    f"{estimate.cost_bounds[key]:.3g}, over its limit of {limit:g}. Add logs of a more careful "
                    "controller, or raise cost_limit.",
                    CostLimitWarning,
                )

    def _excluded_save_params(self) -> list[str]:
        own = "demonstrations", "reward_fn", "cost_fn", "_world", "_logs", "_search", "_last_obs"
        return [*super()._excluded_save_params(), *own]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "_learnt"], variables
