"""CPU time of DiscreteSAC against SB3's DQN, and of a DistralSoftQ update against the number of tasks."""

from functools import partial

import gymnasium as gym
from stable_baselines3 import DQN

from examples.benchmarks.harness import interleaved, one_thread, print_table
from sb3_trust import DiscreteSAC, DistralSoftQ, SoftQ
from sb3_trust.envs import TwoRoomsEnv


def against_dqn(width: int, batch_size: int, train_freq: int) -> list[str]:
    """All of ``learn`` on CartPole: DiscreteSAC with two critics and no actor, DQN with its one."""
    steps = 150 * train_freq
    shared = {"batch_size": batch_size, "train_freq": train_freq, "learning_starts": 100, "device": "cpu", "seed": 0}
    shared["policy_kwargs"] = {"net_arch": [width, width]}
    models = {
        "dqn": DQN("MlpPolicy", "CartPole-v1", exploration_initial_eps=0.05, **shared),
        "ours": DiscreteSAC("MlpPolicy", "CartPole-v1", use_actor=False, **shared),
    }
    seconds = interleaved(
        {name: partial(model.learn, steps, reset_num_timesteps=False) for name, model in models.items()}
    )
    per_step = [f"{seconds[name] / steps * 1e6:.0f}" for name in models]
    return [f"{width}-{width}", batch_size, train_freq, *per_step, f"{seconds['dqn'] / seconds['ours']:.2f}"]


def against_one_task(env_id: str, batch_size: int) -> list[str]:
    def tasks(count: int) -> list[gym.Env]:
        goals = [{"goal": cell} if "TwoRooms" in env_id else {} for cell in TwoRoomsEnv.cells[:count]]
        return [gym.make(env_id, **goal) for goal in goals]

    models = {
        str(count): DistralSoftQ("MlpPolicy", tasks(count), learning_starts=1000 * count, device="cpu", seed=0).learn(
            1001 * count
        )
        for count in (1, 8)
    }
    seconds = interleaved({count: partial(model.train, 150, batch_size) for count, model in models.items()})
    per_update = [f"{seconds[count] / 150 * 1e6:.0f}" for count in models]
    return [env_id, batch_size, *per_update, f"{seconds['8'] / seconds['1']:.2f}"]


def against_soft_q() -> list[str]:
    """All of ``learn`` on CartPole, with each class's defaults."""
    models = {cls.__name__: cls("MlpPolicy", "CartPole-v1", device="cpu", seed=0) for cls in (SoftQ, DistralSoftQ)}
    seconds = interleaved({name: partial(each.learn, 400, reset_num_timesteps=False) for name, each in models.items()})
    return [
        *(f"{each / 400 * 1e6:.0f}" for each in seconds.values()),
        f"{seconds['DistralSoftQ'] / seconds['SoftQ']:.2f}",
    ]


if __name__ == "__main__":
    one_thread()
    print_table(
        ["Network", "Batch", "Steps an update", "DQN, µs a step", "DiscreteSAC, µs a step", "Speed-up"],
        (against_dqn(*setting) for setting in [(64, 32, 4), (64, 128, 1), (128, 128, 4), (256, 64, 2), (256, 256, 1)]),
    )
    print()
    print_table(
        ["Env", "Batch for each task", "1 task, µs an update", "8 tasks, µs an update", "Ratio"],
        (
            against_one_task(*setting)
            for setting in [("sb3_trust/TwoRooms-v0", 32), ("CartPole-v1", 32), ("CartPole-v1", 64)]
        ),
    )
    print()
    print_table(["SoftQ, µs a step", "DistralSoftQ on one task, µs a step", "Ratio"], [against_soft_q()])
