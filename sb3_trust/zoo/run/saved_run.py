"""Opening a run's folder again, or a model's zip: the env as it was trained on, and the model."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from huggingface_sb3 import EnvironmentName
from rl_zoo3.utils import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

from sb3_trust.storage import load_vec_normalize
from sb3_trust.storage.models import ModelFile
from sb3_trust.units.inputs import inputs_of
from sb3_trust.zoo.errors import UsageError, describe, explain_setup_error
from sb3_trust.zoo.parser import Parser
from sb3_trust.zoo.registry import ALGORITHMS
from sb3_trust.zoo.run.flags import StorePairs, check_device, check_names
from sb3_trust.zoo.run.records import BEST_STATISTICS, RECORD_NAME, RunRecord

_BEST = "best_model.zip"
_SETUP_ERRORS = (AssertionError, AttributeError, ImportError, OSError, TypeError, ValueError, gym.error.Error)


def run_parser(name: str, description: str | None, needs_run: bool = True) -> Parser:
    """A parser with the flags that choose a run's model and env."""
    parser = Parser(prog=f"sb3-trust {name}", description=description)
    parser.add_argument("run", type=Path, nargs=None if needs_run else "?", help="a run's folder, or a model's zip")
    parser.add_argument("--env", help="the env's id, for a zip that lies in no run's folder")
    parser.add_argument("--algo", action=_AskForRun, help=argparse.SUPPRESS)
    parser.add_argument("--load-best", action="store_true", help=f"use {_BEST} instead of the final model")
    parser.add_argument("--task", type=int, help="for a multi-task run, the task whose policy to use")
    parser.add_argument("--env-kwargs", nargs="+", action=StorePairs, help="key:value pairs laid over the run's own")
    parser.add_argument("--gym-packages", nargs="+", default=[], help="modules to import, beside the run's own")
    parser.add_argument("--device", default="cpu", help="a PyTorch device (default: cpu)")
    parser.add_argument("--allow-pickle", action="store_true", help="let a model that you trust run code as it loads")
    return parser


class _AskForRun(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise UsageError(f"{parser.prog} takes no --algo: give it a run's folder, such as logs/{values}/Env-v0_1")


@dataclasses.dataclass
class SavedRun:
    """A model, and the env that it was trained on or that ``--env`` names.

    :param policy: the model, the chosen task's policy, or the path of an exported file
    :param env: ``None`` for a zip by itself, unless ``--env`` is given
    :param path: the model's file
    :param name: that file without its suffix, and the task: a start for the names of files made from it
    """

    policy: Any
    env: VecEnv | None
    record: RunRecord
    path: Path
    name: str

    @classmethod
    def open(cls, args: argparse.Namespace, seed: int = 0, first_task: bool = False, **env_options: Any) -> "SavedRun":
        """
        :param args: from a ``run_parser``
        :param first_task: whether a multi-task run without ``--task`` stands for its first task
        :param env_options: for RL Zoo's ``create_test_env``
        """
        check_device(args.device)
        folder = args.run.parent if args.run.is_file() else args.run
        is_alone = args.run.is_file() and not any(folder.glob("*/args.yml"))
        record, trained_with = (RunRecord("", args.env, None, {}), {}) if is_alone else _read_records(folder)
        env_id = args.env or record.env
        packages = [*trained_with.get("gym_packages", []), *args.gym_packages]
        check_names([record.algo] if record.algo else [], [env_id] if env_id else [], packages)
        own_folder = folder / ("" if is_alone else EnvironmentName(record.env))
        path = args.run if args.run.is_file() else folder / (_BEST if args.load_best else f"{own_folder.name}.zip")
        if path.suffix not in (".zip", ".onnx") or not path.is_file():
            raise UsageError(f"{path} is not a saved model")
        settings = {} if is_alone else _read_settings(own_folder)
        task = 0 if args.task is None and first_task and settings.get("tasks") else args.task
        env_kwargs = settings.get("env_kwargs") or trained_with.get("env_kwargs") or {}
        env_kwargs = env_kwargs | ({} if is_alone else _task_arguments(settings, task)) | (args.env_kwargs or {})
        if hasattr(ALGOS.get(record.algo), "task_policy"):
            # A multi-task model loads only with an env for each task.
            env_options["n_envs"] = len(settings.get("tasks", [])) or settings.get("n_envs", 1)
        best = own_folder / BEST_STATISTICS
        statistics = (best if path.name == _BEST and best.is_dir() else own_folder) / "vecnormalize.pkl"
        try:
            env = _make_env(env_id, settings, statistics, seed=seed, env_kwargs=env_kwargs, **env_options)
            policy: Any = path if path.suffix == ".onnx" else _load(path, record.algo, env, args, seed)
            if task is not None and policy is not path:
                policy = policy.task_policy(task)
        except _SETUP_ERRORS as error:
            raise explain_setup_error(error, env_id, hint="") from error
        name = path.stem if task is None else f"{path.stem}-task{task}"
        return cls(policy, env, dataclasses.replace(record, env=env_id), path, name)

    def require_env(self) -> VecEnv:
        if self.env is None:
            raise UsageError(f"{self.path} lies in no run's folder, so name its env with --env")
        return self.env

    @property
    def report_path(self) -> Path:
        """Where ``certify`` leaves its report, and ``export`` looks for it."""
        return self.path.with_name(f"{self.name}{'-onnx' * (self.policy is self.path)}-certificate.json")


def _make_env(env_id: str | None, settings: dict[str, Any], statistics: Path, **options: Any) -> VecEnv | None:
    if env_id is None:
        return None
    options.setdefault("should_render", False)
    # RL Zoo would add the last two wrappers itself, but its way of reading the statistics can run code.
    env = create_test_env(env_id, hyperparams=dict(settings), vec_env_cls=DummyVecEnv, **options)
    if settings.get("normalize"):
        env = normalizer = load_vec_normalize(statistics, env)
        normalizer.training = normalizer.norm_reward = False
    return VecFrameStack(env, settings["frame_stack"]) if settings.get("frame_stack") else env


def _load(path: Path, algo: str, env: VecEnv | None, args: argparse.Namespace, seed: int) -> Any:
    options = {"device": args.device, "seed": seed, "verbose": 0}
    ours = {algorithm.__name__: algorithm for algorithm, _ in ALGORITHMS.values()}
    algorithm: Any = ours.get(ModelFile(path).algorithm or "")
    if algorithm is None:
        if not algo:
            raise UsageError(f"{path} was not saved by sb3_trust, so give the folder of its run")
        return ALGOS[algo].load(path, env=env, **options)
    model = algorithm.load(path, allow_pickle=args.allow_pickle, **options)
    # A checkpoint has the statistics of its own time. The first release kept neither those nor the layout of images.
    if algo and not inputs_of(model).statistics:
        return algorithm.load(path, env=env, allow_pickle=args.allow_pickle, **options)
    return model


def _read_settings(folder: Path) -> dict[str, Any]:
    try:
        return get_saved_hyperparams(str(folder), test_mode=True)[0]
    except (yaml.YAMLError, ImportError, AttributeError) as error:
        raise UsageError(f"cannot read {folder / 'config.yml'}: {describe(error)}") from error


def _task_arguments(settings: dict[str, Any], task: int | None) -> dict[str, Any]:
    """The env arguments of one of a run's tasks."""
    tasks = settings.get("tasks", [])
    if task is None and len(tasks) > 1:
        raise UsageError(f"this run has a policy for each of {len(tasks)} tasks: choose one with --task")
    if task is not None and task not in range(len(tasks)):
        raise UsageError(f"--task is {task}, but this run has {len(tasks)} tasks, counted from 0")
    return tasks[task or 0] if tasks else {}


def _read_records(folder: Path) -> tuple[RunRecord, dict[str, Any]]:
    """A run's record and its command's arguments. A run that RL Zoo made alone has only the arguments."""
    path = next(folder.glob("*/args.yml"), None)
    if path is None:
        inside = sorted(str(found.parent) for found in folder.glob(f"**/{RECORD_NAME}"))
        raise UsageError(f"{folder} is not a run's folder, such as {inside[-1] if inside else 'logs/cpo/Env-v0_1'}")
    try:
        arguments = dict(yaml.unsafe_load(path.read_bytes()))
        if (folder / RECORD_NAME).exists():
            return RunRecord.read(folder), arguments
        return RunRecord(arguments["algo"], arguments["env"], None, {}), arguments
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {describe(error)}") from error
