"""RL Zoo's own command-line flags. It builds and reads its parser inside ``train()``."""

import argparse
import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import gymnasium as gym
import rl_zoo3.train
import torch as th
from rl_zoo3.utils import ALGOS, StoreDict
from stable_baselines3.common.utils import get_device

from sb3_trust.zoo.errors import UsageError, require_known
from sb3_trust.zoo.parser import Parser
from sb3_trust.zoo.run.yaml_files import read_scalar


class StorePairs(StoreDict):
    """RL Zoo's ``key:value`` pairs. A value that is no Python expression is read as a file would have it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        for pair in values:
            key, colon, text = pair.partition(":")
            if not colon:
                raise UsageError(f"{option_string} takes key:value pairs, not {pair!r}")
            try:
                super().__call__(parser, namespace, [pair])
                pairs |= getattr(namespace, self.dest)
            except Exception as error:
                if set(text) & set("([{"):
                    raise UsageError(f"{option_string} {pair!r} is not valid Python: {error}") from error
                pairs[key] = read_scalar(text)
        setattr(namespace, self.dest, pairs)


class _Built(Exception):
    """Ends RL Zoo's ``train`` once it has built its parser."""


def _train(parser: Parser, parse_args: Callable[[], argparse.Namespace], manager: type | None = None) -> None:
    """Call RL Zoo's ``train`` with our parser and manager. It has no argument for either."""
    parsers = SimpleNamespace(ArgumentParser=lambda: parser)
    with patch.multiple(rl_zoo3.train, argparse=parsers, ExperimentManager=manager):
        parser.parse_args = parse_args  # type: ignore[assignment]
        rl_zoo3.train.train()


def training_parser(name: str, description: str | None) -> Parser:
    """The parser that RL Zoo's ``train`` builds, for our subcommand ``name``."""

    def stop() -> NoReturn:
        raise _Built

    with suppress(_Built):
        _train(parser := Parser(prog=f"sb3-trust {name}", description=description), stop)
    parser.add_argument("--algo", default=parser.get_default("algo"), help=f"one of: {', '.join(sorted(ALGOS))}")
    for action in list(parser._actions):
        if isinstance(action, StoreDict):
            parser.add_argument(*action.option_strings, nargs="+", action=StorePairs, help=action.help)
    return parser


def train_with(args: argparse.Namespace, manager: type) -> None:
    """Run RL Zoo's ``train`` on parsed arguments, with ``manager`` as its ``ExperimentManager``."""
    _train(Parser(), lambda: args, manager)


def check_names(algos: Iterable[str], envs: Iterable[str], gym_packages: Iterable[str]) -> None:
    """Import the packages that register envs, and refuse an unknown algorithm or env."""
    for package in gym_packages:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            raise UsageError(f"--gym-packages {package}: {error}") from error
    for algo in algos:
        require_known("algorithm", algo, ALGOS)
    for env in envs:
        require_known("env", env, gym.registry, ". If a module of yours registers it, name that with --gym-packages")
        if env.count(":") > 1:
            raise UsageError(f"RL Zoo cannot name a folder after {env!r}: register it with at most one colon")


def check_device(name: str, here: bool = True) -> None:
    """Refuse a device that torch does not know or, if the run is ``here``, that this machine does not have."""
    try:
        device = get_device(name)
        if here:
            th.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise UsageError(f"cannot use --device {name!r}; try auto, cpu or cuda ({reason})") from error


def check_training_flags(args: argparse.Namespace, here: bool = True) -> None:
    """Refuse the flags of ``train`` that would otherwise fail late, or with a traceback."""
    check_device(args.device, here)
    for name in ("eval_episodes", "n_eval_envs") if args.eval_freq > 0 or args.optimize_hyperparameters else ():
        if getattr(args, name) < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {getattr(args, name)}")
    needed = {"tensorboard": args.tensorboard_log, "wandb": args.track, "optunahub": args.sampler == "auto"}
    for module in needed if here else ():
        if needed[module] and find_spec(module) is None:
            raise UsageError(f"{module} is not installed: pip install {module}")
