"""CPU time to a return of 475 on CartPole from ten expert episodes, against the imitation library's GAIL.

It needs that library, and so the oldest stack:

    .venv-oldest/bin/python -m examples.benchmarks.imitation_speed [--seeds 0 1 2] [--max-steps 65536]

The time counts building the model and training it, but not the evaluations between rounds. The peer takes minutes;
stopped early by --max-steps, it gives a lower bound on each ratio.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from imitation.algorithms.adversarial import gail
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util.logger import HierarchicalLogger
from imitation.util.networks import RunningNorm
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger

from examples.benchmarks.harness import one_thread, print_table
from sb3_trust.demos import load_demonstrations
from sb3_trust.imitation import ASAF, ASQF, BC, GAIL
from tests.demos.samples import DATA

ENV_ID, TARGET = "CartPole-v1", 475
PEER = "imitation's GAIL"


def ours(algorithm, demonstrations, seed):
    """Yields the model after each 2,048 steps."""
    model = algorithm("MlpPolicy", ENV_ID, demonstrations=demonstrations, seed=seed, device="cpu")
    while True:
        yield model.learn(2048, reset_num_timesteps=False)


def peer(demonstrations, seed):
    """Yields the learner after each round, with the settings of imitation's documentation."""
    env = make_vec_env(ENV_ID, 8, seed=seed)
    learner = PPO("MlpPolicy", env, batch_size=64, learning_rate=4e-4, gamma=0.95, n_epochs=5, seed=seed, device="cpu")
    trainer = gail.GAIL(
        demonstrations=demonstrations.to_imitation(),
        demo_batch_size=1024,
        gen_replay_buffer_capacity=512,
        n_disc_updates_per_round=8,
        venv=env,
        gen_algo=learner,
        reward_net=BasicRewardNet(env.observation_space, env.action_space, normalize_input_layer=RunningNorm),
        allow_variable_horizon=True,
        log_dir="output/benchmarks/imitation_gail",
        custom_logger=HierarchicalLogger(Logger("output/benchmarks/imitation_gail", []), format_strs=[]),
    )
    while True:
        trainer.train(trainer.gen_train_timesteps)
        yield learner


CONTENDERS = {
    PEER: peer,
    "ASAF": partial(ours, ASAF),
    "ASQF": partial(ours, ASQF),
    "BC": partial(ours, BC),
    "GAIL": partial(ours, GAIL),
}


def race(rounds, max_steps):
    """CPU seconds and steps until the target is reached or the steps run out, and whether it was reached."""
    seconds = 0.0
    while True:
        start = time.process_time()
        model = next(rounds)
        seconds += time.process_time() - start
        reached = evaluate_policy(model, make_vec_env(ENV_ID, 10, seed=1000), 10)[0] >= TARGET
        if reached or model.num_timesteps >= max_steps:
            return seconds, model.num_timesteps, reached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--max-steps", type=int, default=200_000)
    args = parser.parse_args()
    demonstrations = load_demonstrations(DATA / "cartpole_expert")
    next(ours(ASAF, demonstrations, 0))  # the first optimizer of a process imports much of torch

    runs = {name: [] for name in CONTENDERS}
    for seed in args.seeds:
        for name, contender in CONTENDERS.items():
            runs[name].append(race(contender(demonstrations, seed), args.max_steps))
    medians = {name: statistics.median(run[0] for run in results) for name, results in runs.items()}
    print_table(
        ["Algorithm", "CPU seconds by seed", "Steps by seed", "Reached 475", "Speed against the peer (medians)"],
        (
            [
                name,
                ", ".join(f"{seconds:.2f}" for seconds, _, _ in results),
                ", ".join(f"{steps:,}" for _, steps, _ in results),
                f"{np.sum([reached for _, _, reached in results])} of {len(results)}",
                f"{medians[PEER] / medians[name]:.1f}×",
            ]
            for name, results in runs.items()
        ),
    )


if __name__ == "__main__":
    one_thread()
    main()
