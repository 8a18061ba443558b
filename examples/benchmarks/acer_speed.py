"""ACERTrust without replay against SB3's A2C, with one env and equal networks and n_steps; and its two routes.

python -m examples.benchmarks.acer_speed
"""

from functools import partial

from stable_baselines3 import A2C

from examples.benchmarks.harness import interleaved, one_thread, print_table
from sb3_trust.acer import ACERTrust


def row(label, env_id, n_steps, steps, ours, peer):
    models = {"ours": ours, "peer": peer}
    models = {name: make("MlpPolicy", env_id, n_steps=n_steps, seed=0, device="cpu") for name, make in models.items()}
    seconds = interleaved({name: partial(model.learn, steps) for name, model in models.items()})
    speeds = [f"{steps / seconds[name]:,.0f}" for name in models]
    return label, env_id, n_steps, *speeds, f"{seconds['peer'] / seconds['ours']:.1f}×"


def rows():
    no_replay, replay = partial(ACERTrust, replay_ratio=0), partial(ACERTrust, learning_starts=0)
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        for n_steps in (5, 20):
            yield row("`replay_ratio=0` against A2C", env_id, n_steps, 600, no_replay, A2C)
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        yield row("defaults against `fast_path=False`", env_id, 20, 300, replay, partial(replay, fast_path=False))


if __name__ == "__main__":
    one_thread()
    print_table(["Comparison", "Env", "n_steps", "Steps/s", "Peer's steps/s", "Ratio"], rows())
