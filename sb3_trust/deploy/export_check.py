"""Compare an exported file with ``predict``, because an export records only one path through the torch code."""

import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_trust.core.masks import choice_sizes
from sb3_trust.deploy.export_graph import DeployedPolicy
from sb3_trust.deploy.file_policy import open_session
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.units.inputs import WHOLE, by_key

_N_PROBES = 8
CANNOT_FOLLOW = (
    "The exported policy would not act as predict() does, so nothing was written. An export follows only the policy's "
    "torch code: not an overridden predict(), a step through NumPy, or a branch on a tensor's value."
)


def probes_for(module: DeployedPolicy) -> list[th.Tensor]:
    """A batch for each input. It draws on no random state that training uses."""
    rng, batches = np.random.default_rng(0), []
    for key, space in by_key(copy.deepcopy(module.wrapping.observation_space)).items():
        if np.issubdtype(space.dtype, np.floating):
            noise = rng.standard_normal((_N_PROBES, *space.shape))
            mean, std = module.inputs.statistics.get(key, (None, None))
            if mean is not None and std is not None and mean.shape == space.shape:
                batch = mean + std * noise
            else:
                batch = np.where(space.low >= 0, np.abs(noise), noise)  # a features extractor may take logarithms
        else:
            space.seed(0)
            batch = np.array([space.sample() for _ in range(_N_PROBES)])
        batches.append(batch.astype(space.dtype))
    actions: Any = module.wrapping.action_space
    for name, (shape, dtype) in module.others.items():
        if name == "action_masks":
            scores = [rng.random((_N_PROBES, size)) for size in choice_sizes(actions)]
            batch = np.hstack([part >= np.median(part, axis=1, keepdims=True) for part in scores])
        elif name == "state":
            batch = np.zeros((_N_PROBES, *shape))
        else:
            share = rng.random((_N_PROBES, *shape))
            share = {"low": share / 4, "high": 1 - share / 4}.get(name, share)
            batch = actions.low + share * (actions.high - actions.low)
        batches.append(batch.astype(dtype))
    return [th.tensor(batch, device=module.network.policy.device) for batch in batches]


@th.no_grad()
def require_acts_as_predict(module: DeployedPolicy, policy: ModelPolicy, probes: list[th.Tensor]) -> None:
    """Whether the module's network, behind the wrappers that it repeats, gives ``predict``'s deterministic actions."""
    widened = module.widened(*probes)[0]
    parts = {key: part.cpu().numpy() for key, part in widened.items()}
    parts |= {key: np.moveaxis(parts[key], -1, 1) for key in module.inputs.channels_last if key in parts}
    expected_shapes = {key: space.shape for key, space in by_key(policy.observation_space).items()}
    if {key: part.shape[1:] for key, part in parts.items()} != expected_shapes or (
        policy.action_space != module.wrapping.outer_action_space
    ):
        raise ValueError(
            f"A wrapper around {module.wrapping} changes the spaces, so a file could not include them. "
            "Put that wrapper beneath them."
        )
    masks = probes[-1] if "action_masks" in module.others else None
    options = {} if masks is None else {"action_masks": masks.cpu().numpy()}
    obs = module.inputs.normalize(parts.get(WHOLE, parts))
    expected, state = policy.source.predict(obs, deterministic=True, **options)
    if state is not None and not module.network.state_size:
        raise ValueError("This policy's predict() has a state, which a file can carry only for RecurrentPPO or History")
    network = copy.copy(module.network)
    network.deterministic = True
    recurrent = probes[0].new_zeros((_N_PROBES, network.state_size), dtype=th.float32) if network.state_size else None
    actions = network(module.prepared(widened), masks, recurrent)[0].cpu().numpy()
    if not _are_alike(actions, expected, policy.action_space):
        raise ValueError(CANNOT_FOLLOW)


@th.no_grad()
def require_runs_as_module(exported: Any, module: DeployedPolicy, probes: dict[str, th.Tensor]) -> None:
    """Whether the file gives what the module does, on other inputs and another batch size than it was traced with."""
    with th.random.fork_rng(devices=[]):
        expected = dict(zip(module.output_names, module(*probes.values()), strict=True))
    feed = {name: tensor.cpu().numpy() for name, tensor in probes.items()}
    try:
        results = dict(zip(expected, open_session(exported).run(None, feed), strict=True))
    except Exception as error:  # the runtime's errors have no base class of their own
        raise ValueError(f"{CANNOT_FOLLOW} The runtime said: {error}") from error
    name = module.output_names[0 if module.network.deterministic else 1]
    space = module.wrapping.action_space if name == "action" else None
    if not _are_alike(results[name], expected[name].cpu().numpy(), space):
        raise ValueError(CANNOT_FOLLOW)


def _are_alike(first: np.ndarray, second: np.ndarray, space: spaces.Space | None) -> bool:
    if first.shape != second.shape:
        return False
    if space is None or isinstance(space, spaces.Box):
        return bool((np.abs(first - second) <= 1e-3 * np.abs(second).max(axis=0) + 1e-6 * _reach(space)).all())
    # Rounding may break one near tie between discrete actions the other way.
    return (first != second).reshape(_N_PROBES, -1).any(axis=1).sum() <= 1


def _reach(space: spaces.Box | None) -> Any:
    return 1 if space is None else np.minimum(space.high.astype(float) - space.low, 1e3)
