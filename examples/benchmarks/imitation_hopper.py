"""Train a Hopper expert with TRPO, record 25 of its episodes, and imitate them with ASAF and BC.

python -m examples.benchmarks.imitation_hopper
"""

from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from examples.benchmarks.harness import RESULTS, cached, one_thread, print_table
from sb3_trust import ASAF, BC, TRPO
from sb3_trust.demos import load_demonstrations, record_demonstrations

ENV_ID, SEEDS, N_EVAL_EPISODES = "Hopper-v5", range(3), 10
FOLDER = RESULTS / "hopper_expert"
#: The steps and arguments of each algorithm.
SETTINGS = {
    ASAF: (80_000, {"n_steps": 512, "n_epochs": 50, "policy_kwargs": {"log_std_init": -2}}),
    BC: (1_000_000, {"batch_size": 256, "policy_kwargs": {"log_std_init": -1}}),
}


def mean_return(model, normalizer):
    """The deterministic policy's, always from the same starts."""
    env = VecNormalize(make_vec_env(ENV_ID, N_EVAL_EPISODES, seed=2000), training=False)
    env.obs_rms = normalizer.obs_rms
    return evaluate_policy(model, env, N_EVAL_EPISODES)[0]


def record_expert():
    """Saves the demonstrations, and returns the expert's return."""
    if not (FOLDER / "model.zip").exists():
        env = VecNormalize(make_vec_env(ENV_ID, 8, seed=0))
        settings = {"n_steps": 512, "batch_size": 256, "policy_kwargs": {"log_std_init": -1}}
        model = TRPO("MlpPolicy", env, **settings, seed=0, device="cpu").learn(800_000)
        model.save(FOLDER / "model.zip")
        env.save(str(FOLDER / "statistics.pkl"))
    env = VecNormalize.load(str(FOLDER / "statistics.pkl"), make_vec_env(ENV_ID, 5))
    model = TRPO.load(FOLDER / "model.zip", device="cpu")
    record_demonstrations(model, env, 25, deterministic=True, seed=1000).save(FOLDER / "demonstrations")
    return mean_return(model, env)


def imitate(algorithm, seed):
    hide_reward = partial(gym.wrappers.TransformReward, func=lambda reward: 0.0)
    demonstrations = load_demonstrations(FOLDER / "demonstrations")
    # Statistics that keep moving would shift the policy's inputs under a fit this close.
    env = VecNormalize(make_vec_env(ENV_ID, 4, wrapper_class=hide_reward), training=False)
    env.obs_rms.update(np.concatenate([episode.obs for episode in demonstrations]))
    steps, settings = SETTINGS[algorithm]
    settings = {**settings, "learning_rate": lambda remaining: 3e-3 * remaining}
    model = algorithm("MlpPolicy", env, demonstrations, **settings, seed=seed, device="cpu")
    return mean_return(model.learn(steps), env)


def main():
    expert = cached("hopper_expert/return", record_expert)
    shown = np.mean([episode.rews.sum() for episode in load_demonstrations(FOLDER / "demonstrations")])
    print(f"The expert's return is {expert:.0f}, and that of its demonstrations {shown:.0f}.\n")

    def row(algorithm):
        name = algorithm.__name__
        returns = [cached(f"imitation/{ENV_ID}-{name}-{seed}", partial(imitate, algorithm, seed)) for seed in SEEDS]
        by_seed = ", ".join(f"{value:.0f}" for value in returns)
        return name, f"{SETTINGS[algorithm][0]:,}", by_seed, f"{np.median(returns) / expert:.2f}"

    print_table(["Algorithm", "Steps", "Return by seed", "Median, as a share of the expert's"], map(row, SETTINGS))


if __name__ == "__main__":
    one_thread()
    main()
