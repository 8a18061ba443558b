"""Record an expert, save and load its demonstrations, imitate it, and hand the policy to CPO and to SB3's PPO."""

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_trust import ASAF, CPO
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import load_demonstrations, record_demonstrations
from sb3_trust.envs import CostFunction


def expert(obs):
    """Push the cart to where the pole is falling."""
    position, velocity, angle, angular_velocity = obs
    return int(0.03 * position + 0.1 * velocity + angle + 0.3 * angular_velocity > 0)


def off_centre(obs, action, next_obs, info):
    return float(abs(next_obs[0]) > 0.5)


def report(name, model):
    print(f"{name}: return {evaluate_policy(model, make_vec_env('CartPole-v1', 5, seed=1), 5)[0]:.0f}")


if __name__ == "__main__":
    record_demonstrations(expert, "CartPole-v1", n_episodes=10, seed=0).save("output/cartpole_demonstrations")
    demonstrations = load_demonstrations("output/cartpole_demonstrations")
    print(demonstrations)

    imitator = ASAF("MlpPolicy", "CartPole-v1", demonstrations=demonstrations, seed=0).learn(10_000)
    imitator.save("output/asaf_cartpole")
    report("ASAF", imitator)

    # All three use SB3's ActorCriticPolicy, so the weights carry over. The critic is still untrained.
    ppo = PPO("MlpPolicy", "CartPole-v1", seed=0)
    ppo.policy.load_state_dict(imitator.policy.state_dict())
    report("PPO, trained on from ASAF", ppo.learn(4096))

    env = CostFunction(gym.make("CartPole-v1"), off_centre)
    cpo = CPO("MlpPolicy", env, cost_limit=25, seed=0)
    cpo.policy.load_state_dict(imitator.policy.state_dict())
    result = evaluate_constrained(cpo.learn(10_000), env, n_eval_episodes=5, deterministic=False)
    print(f"CPO, trained on from ASAF: return {result.rewards.mean():.0f}, cost {result.costs['cost'].mean():.1f}")
