"""Whether a policy and an env suit each other."""

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.deploy.policy import Policy
from sb3_trust.envs.wrapping import Wrapping, stages_in
from sb3_trust.units.inputs import layout
from sb3_trust.units.wrappers import wrappers_of


def observes(policy: Policy, space: spaces.Space) -> bool:
    """Whether the policy can read observations from ``space``. SB3's ``predict`` moves an image's channels itself."""
    if policy.observation_space is None:
        return True
    ours, theirs = layout(policy.observation_space), layout(space)

    def is_like(key: str) -> bool:
        kind, shape = theirs[key]
        return ours[key] in ((kind, shape), (kind, shape[-1:] + shape[:-1]) if not policy.is_deployed else None)

    return ours.keys() == theirs.keys() and all(map(is_like, ours))


def require_fit(policy: Policy, observation_space: spaces.Space, action_space: spaces.Space, exactly: bool) -> None:
    """:param exactly: whether the bounds of Box actions must be the same too"""
    if not observes(policy, observation_space):
        raise ValueError(
            f"The policy's observation space is {policy.observation_space}, but the env's is {observation_space}. "
            "Wrap the env as in training."
        )
    ours = policy.action_space
    if ours is not None and (ours != action_space if exactly else layout(ours) != layout(action_space)):
        raise ValueError(f"The policy's action space is {ours}, but the env's is {action_space}")


def require_same_wrappers(policy: Policy, env: VecEnv) -> None:
    """A model's file repeats the wrappers of its training, so a certificate must not rest on others."""
    trained, found = policy.inputs.wrapping, wrappers_of(env).shipped
    if trained is not None and found is not None and stages_in(trained) != stages_in(found):
        raise ValueError(
            f"The model was trained under {Wrapping.from_json(trained)}, but the env has {Wrapping.from_json(found)}"
        )
