"""SAC against SB3's: CPU time at equal settings, and to a return of 2500 on HalfCheetah-v5 with each one's defaults.

Pass `equal` or `defaults` to run only one of the two. In the second, SB3's gets ten times the time that ours took.
"""

import math
import sys
import time
from functools import partial

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from examples.benchmarks.harness import cached, interleaved, one_thread, print_table
from sb3_trust import SAC

ENV, GOAL = "HalfCheetah-v5", 2500


def equal_settings(train_freq: int) -> list[object]:
    """Each takes one step of its critics and one of its actor for every env step."""
    shared = {"batch_size": 128, "learning_starts": 100, "train_freq": train_freq, "gradient_steps": train_freq}
    shared |= {"buffer_size": 10_000, "seed": 0, "device": "cpu"}
    models = {
        "ours": SAC("MlpPolicy", ENV, policy_delay=1, policy_kwargs={"layer_norm": False}, **shared),
        "SB3": sb3.SAC("MlpPolicy", ENV, policy_kwargs={"net_arch": [64, 64]}, **shared),
    }
    times = interleaved({name: partial(m.learn, 150, reset_num_timesteps=False) for name, m in models.items()}, 3)
    return [train_freq, *(round(150 / seconds) for seconds in times.values()), f"{times['SB3'] / times['ours']:.2f}"]


class UntilGoal(BaseCallback):
    """Stops once a training episode has reached the goal and three more confirm it. Those do not count as time."""

    def __init__(self, most_seconds: float) -> None:
        super().__init__()
        self.most_seconds, self.has_arrived = most_seconds, False

    def _on_training_start(self) -> None:
        self.start = time.process_time()

    def _on_step(self) -> bool:
        self.seconds = time.process_time() - self.start
        if self.locals["infos"][0].get("episode", {}).get("r", 0) >= GOAL:
            mean = evaluate_policy(self.model, make_vec_env(ENV, 3, seed=1000), 3, deterministic=False)[0]
            self.start, self.has_arrived = time.process_time() - self.seconds, bool(mean >= GOAL)
        return not self.has_arrived and self.seconds < self.most_seconds


def to_goal(algorithm: type, seed: int, most_seconds: float = math.inf) -> dict:
    model, callback = algorithm("MlpPolicy", ENV, seed=seed, device="cpu"), UntilGoal(most_seconds)
    model.learn(100_000, callback)
    best = max(episode["r"] for episode in model.ep_info_buffer)
    return {"arrived": callback.has_arrived, "steps": model.num_timesteps, "seconds": callback.seconds, "best": best}


def defaults(seed: int) -> list[object]:
    runs = [ours := cached(f"sac_speed/ours-{seed}", partial(to_goal, SAC, seed))]
    if ours["arrived"]:
        runs.append(cached(f"sac_speed/sb3-{seed}", partial(to_goal, sb3.SAC, seed, 10 * ours["seconds"])))
    cells = [
        f"{'arrived' if run['arrived'] else 'not there'} after {run['steps']:,} steps and {run['seconds']:.0f} s, "
        f"best episode {run['best']:.0f}"
        for run in runs
    ]
    return [seed, *cells, ""][:3]


if __name__ == "__main__":
    one_thread()
    if "defaults" not in sys.argv:
        print_table(["Env steps between updates", "Our steps/s", "SB3's", "Ratio"], map(equal_settings, (1, 50)))
    if "equal" not in sys.argv:
        print_table(["Seed", "Ours", "SB3's"], map(defaults, range(3)))
