"""Replay a trained model. Name it by its run's folder or its zip, or with RL Zoo's flags."""

import argparse
import itertools
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch as th
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_model_path
from tqdm.auto import tqdm

from sb3_trust.deploy.episodes import Episode, EpisodeRunner
from sb3_trust.deploy.sources import as_policy
from sb3_trust.deploy.stepper import Stepper
from sb3_trust.zoo.errors import UsageError, own_errors_as_usage
from sb3_trust.zoo.registry import ALGORITHMS
from sb3_trust.zoo.run.flags import check_device, check_names
from sb3_trust.zoo.run.folders import highest_number
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = run_parser("enjoy", __doc__, needs_run=False)
    parser.add_argument("--algo", default="ppo", help="with --env, finds the latest run in --folder")
    parser.add_argument("-f", "--folder", help="(default: logs, or RL Zoo's published models for its own algorithms)")
    parser.add_argument("--exp-id", type=int, default=0, help="the run's number (default: the latest; -1: it has none)")
    parser.add_argument("--load-checkpoint", type=int, metavar="STEPS", help="use the checkpoint after so many steps")
    parser.add_argument("--load-last-checkpoint", action="store_true", help="use the last checkpoint")
    parser.add_argument("-n", "--n-timesteps", type=int, default=1000, help="(default: 1000)")
    parser.add_argument("--n-envs", type=int, default=1, help="(default: 1)")
    parser.add_argument("--no-render", action="store_true", help="open no window")
    parser.add_argument("--deterministic", action="store_true", help="the default, but for Atari and MiniGrid")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--reward-log", help="a folder for the episodes' monitor files")
    parser.add_argument("--num-threads", type=int, default=-1, help="for PyTorch")
    parser.add_argument("--verbose", type=int, default=1, help="0 prints no episodes")
    parser.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    parser.add_argument("--norm-reward", "--custom-objects", action="store_true", help="RL Zoo's; they change nothing")
    return parser.parse(argv)


def _find_model(args: argparse.Namespace) -> Path:
    env = EnvironmentName(args.env or "CartPole-v1")
    check_names([args.algo], [env.gym_id], args.gym_packages)
    check_device(args.device)
    folder = args.folder or "logs"
    algo_folder = Path(folder, args.algo)
    number = args.exp_id or highest_number(algo_folder, f"{env}_") or -1
    checkpoint = args.load_checkpoint
    if args.load_last_checkpoint and checkpoint is None:
        run_folder = algo_folder / f"{env}_{number}" if number > 0 else algo_folder
        checkpoint = highest_number(run_folder, "rl_model_", "_steps.zip") or None
    try:
        found = get_model_path(number, folder, args.algo, env, args.load_best, checkpoint, args.load_last_checkpoint)
    except (AssertionError, ValueError) as error:
        raise UsageError(str(error)) from error
    return Path(found[1])


def _steps(runner: EpisodeRunner, stepper: Stepper, n_envs: int) -> Iterator[None]:
    for _, rows in stepper.waves(runner.rows[:n_envs], range(sys.maxsize)):
        yield from runner.step_wave(rows)


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    if args.run is None and args.folder is None and args.algo not in ALGORITHMS:
        check_names([args.algo], [], [])
        return subprocess.call([sys.executable, "-m", "rl_zoo3.enjoy", *argv])
    args.run = args.run or _find_model(args)
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
    options = {"n_envs": args.n_envs, "should_render": not args.no_render, "log_dir": args.reward_log}
    run = SavedRun.open(args, args.seed, first_task=True, **options)
    print(f"Loaded {run.path}")
    with closing(run.require_env()) as env, own_errors_as_usage():
        samples = ExperimentManager.is_atari(run.record.env) or ExperimentManager.is_minigrid(run.record.env)
        policy = as_policy(run.policy, not (args.stochastic or (samples and not args.deterministic)))
        limits, episodes = policy.limits or run.record.cost_limits, []

        def report(episode: Episode, info: object) -> None:
            episodes.append(episode)
            if args.verbose:
                print(f"Episode Reward: {episode.reward:.2f}\nEpisode Length {episode.length}")
                for key, limit in limits.items():
                    print(f"Episode {key}: {episode.costs[key]:.2f} (limit {limit:g})")

        with Stepper(policy, env) as stepper, suppress(KeyboardInterrupt):
            runner = EpisodeRunner(stepper, list(limits), on_episode=report, render=not args.no_render)
            steps = itertools.islice(_steps(runner, stepper, args.n_envs), args.n_timesteps)
            for _ in tqdm(steps, total=args.n_timesteps, disable=not args.progress):
                pass
    if episodes and args.verbose:
        print(f"{len(episodes)} Episodes")
        rewards, lengths = [each.reward for each in episodes], [each.length for each in episodes]
        for name, values in (("reward", np.array(rewards)), ("episode length", np.array(lengths))):
            print(f"Mean {name}: {np.mean(values):.2f} +/- {np.std(values):.2f}")
    return 0
