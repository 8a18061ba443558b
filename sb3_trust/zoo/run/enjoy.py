"""Replay a trained model, with RL Zoo's flags and log layout."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gymnasium import spaces
from rl_zoo3.enjoy import enjoy
from rl_zoo3.utils import ALGOS, create_test_env, get_model_path
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_trust.core.costs import read_cost
from sb3_trust.core.masks import VecMasks
from sb3_trust.deploy.evaluated_policy import follows_masks
from sb3_trust.zoo.errors import UsageError
from sb3_trust.zoo.registry import ALGORITHMS
from sb3_trust.zoo.run.evaluation import acting_on
from sb3_trust.zoo.run.flags import check_device, check_names, parser_of, run_with
from sb3_trust.zoo.run.folders import highest_number
from sb3_trust.zoo.run.records import RECORD_NAME, RunRecord
from sb3_trust.zoo.run.saved_run import read_settings, statistics_folder, task_arguments


class _PrintCosts(VecEnvWrapper):
    """Prints the costs of the first env's episodes, as RL Zoo prints their rewards."""

    def __init__(self, env: VecEnv, limits: dict[str, float]):
        super().__init__(env)
        self._limits, self._totals = limits, dict.fromkeys(limits, 0.0)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for key, limit in self._limits.items():
            self._totals[key] += read_cost(infos[0], key)
            if dones[0]:
                print(f"Episode {key}: {self._totals[key]:.2f} (limit {limit:g})")
                self._totals[key] = 0.0
        return observations, rewards, dones, infos


class _Replay:
    """Builds the env and loads the model for RL Zoo's loop."""

    def __init__(self, args: Any, run_folder: Path):
        self._args = args
        self._tasks: list[int] = []
        self._masker: VecMasks | None = None
        has_record = (run_folder / RECORD_NAME).exists()
        self._limits = RunRecord.read(run_folder).cost_limits if has_record and args.verbose else {}

    def create_env(self, env_id: str, *, hyperparams: Any, env_kwargs: Any, stats_path: Any, **options: Any) -> VecEnv:
        if hyperparams.get("tasks"):
            self._tasks = [self._args.task or 0] * self._args.n_envs
        env_kwargs = env_kwargs | task_arguments(hyperparams, self._args.task) | (self._args.env_kwargs or {})
        stats_path = stats_path and statistics_folder(stats_path, self._args.load_best)
        env = create_test_env(env_id, hyperparams=hyperparams, env_kwargs=env_kwargs, stats_path=stats_path, **options)
        env = _PrintCosts(env, self._limits) if self._limits else env
        # RL Zoo asks for the env before the model, so it is not yet known whether that follows masks.
        if isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete):
            env = self._masker = VecMasks(env, keeps_next=False)
        return env

    def load(self, path: str, **options: Any) -> Any:
        try:
            model = ALGOS[self._args.algo].load(path, **options)
        except ValueError as error:
            raise UsageError(str(error)) from error
        masked = self._masker is not None and follows_masks(model, self._masker.venv)
        return acting_on(model, self._masker if masked else None, self._tasks)


def _find_model(args: Any) -> tuple[str, str, str]:
    algo_folder = Path(args.folder, args.algo)
    number = args.exp_id or highest_number(algo_folder, f"{args.env}_") or -1
    checkpoint = args.load_checkpoint
    if args.load_last_checkpoint and checkpoint is None:
        run_folder = algo_folder / f"{args.env}_{number}" if number > 0 else algo_folder
        checkpoint = highest_number(run_folder, "rl_model_", "_steps.zip") or None
    try:
        return get_model_path(
            number, args.folder, args.algo, args.env, args.load_best, checkpoint, args.load_last_checkpoint
        )
    except (AssertionError, ValueError) as error:
        raise UsageError(str(error)) from error


def main(argv: Sequence[str]) -> int:
    parser = parser_of(enjoy, "enjoy", __doc__)
    parser.add_argument("--task", type=int, help="for a multi-task run, the task to replay (default: 0)")
    args = parser.parse(argv)
    check_names([args.algo], [args.env.gym_id], args.gym_packages)
    check_device(args.device)
    from_hub = args.folder == parser.get_default("folder")
    if from_hub and args.algo not in ALGORITHMS:
        run_with(enjoy, args)
        return 0
    # RL Zoo's default folder stands for its published models, among which are none of this package's.
    args.folder = "logs" if from_hub else args.folder
    found = _find_model(args)
    replay = _Replay(args, Path(found[2]))
    algos = {name: SimpleNamespace(load=replay.load) for name in ALGOS}
    ours = {"get_model_path": lambda *_: found, "get_saved_hyperparams": read_settings}
    run_with(enjoy, args, create_test_env=replay.create_env, ALGOS=algos, **ours)
    return 0
