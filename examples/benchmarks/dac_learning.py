"""DAC with default settings and the env's reward hidden. `imitation_lunar_lander` has it beside the other methods.

python -m examples.benchmarks.dac_learning {discrete,random,robots} [--seeds 0 1 2] [--envs Hopper-v5] [--episodes 1 5]
"""

import argparse
from functools import partial

from examples.benchmarks import lunar_lander as lander
from examples.benchmarks.harness import RESULTS, cached, one_thread, print_table
from examples.benchmarks.imitation_lunar_lander import by_seed
from sb3_trust import DAC, SAC
from sb3_trust.demos import record_demonstrations

#: DAC's steps on each robot.
ROBOTS = {"Hopper-v5": 200_000, "HalfCheetah-v5": 100_000}
EXPERT_STEPS = 250_000


def discrete(seeds):
    returns = [lander.imitate(DAC, 1, seed, env_id=lander.DISCRETE) for seed in seeds]
    print_table(["The pilot", "DAC, one episode"], [[f"{lander.pilot_return(lander.DISCRETE):.0f}", by_seed(returns)]])


def random(seeds):
    """A control: if DAC lands after imitating random actions, something other than the demonstrations has taught it."""

    def run(seed):
        env = lander.training_env()
        env.action_space.seed(seed)
        shown = record_demonstrations(lambda obs: env.action_space.sample(), env, 1, seed=seed)
        return lander.mean_return(DAC("MlpPolicy", env, shown, seed=seed, device="cpu").learn(20_000))

    print_table(["DAC, one random episode"], [[by_seed([cached(f"dac/random-{s}", partial(run, s)) for s in seeds])]])


def expert(env_id):
    path = RESULTS / "dac" / f"{env_id}-expert.zip"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        SAC("MlpPolicy", env_id, seed=0, device="cpu").learn(EXPERT_STEPS).save(path)
    return SAC.load(path, device="cpu")


def robots(seeds, env_ids, counts):
    def run(env_id, n_episodes, seed):
        shown = record_demonstrations(expert(env_id), env_id, n_episodes, deterministic=True, seed=seed)
        model = DAC("MlpPolicy", lander.training_env(env_id), shown, seed=seed, device="cpu").learn(ROBOTS[env_id])
        return lander.mean_return(model, env_id)

    def row(env_id):
        best = cached(f"dac/{env_id}-expert", lambda: lander.mean_return(expert(env_id), env_id))
        runs = [[cached(f"dac/{env_id}-{n}-{seed}", partial(run, env_id, n, seed)) for seed in seeds] for n in counts]
        return env_id, f"{best:.0f}", *map(by_seed, runs)

    print_table(["", "The expert", *(f"DAC, from {n} episodes" for n in counts)], map(row, env_ids))


if __name__ == "__main__":
    one_thread()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["discrete", "random", "robots"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--envs", nargs="+", choices=ROBOTS, default=list(ROBOTS))
    parser.add_argument("--episodes", type=int, nargs="+", default=[1, 5])
    args = parser.parse_args()
    tasks = {"discrete": discrete, "random": random, "robots": partial(robots, env_ids=args.envs, counts=args.episodes)}
    tasks[args.task](args.seeds)
