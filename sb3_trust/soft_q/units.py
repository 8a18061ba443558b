"""What ``auto_scale`` means for the soft Q-learners: the unit of their values, and where those values start."""

import torch as th

from sb3_trust.soft_q.networks import StackedNetwork
from sb3_trust.units.scaling import Scaled, is_free

#: The mean square of the rewards is averaged over about this share of the updates so far.
MEMORY = 1 / 8
#: Without discounting, a cost that never ends is counted for this many steps.
_LONGEST_HORIZON = 1000


def units_of(sizes: list[float]) -> list[float]:
    """Each task's unit. A task that has had no reward yet borrows the largest of the others', or else takes 1."""
    return [size or max(sizes) or 1.0 for size in sizes]


def scaled_layers(
    network: StackedNetwork, followers: list[StackedNetwork], unit: th.Tensor | float | None
) -> list[Scaled]:
    """A network's first layer, and its last if that gives values in a ``unit``."""
    layers, copies, extractor = network.layers, [each.layers for each in followers], next(iter(network.extractors))
    first = Scaled(*layers[0], extractor, unit if len(layers) == 1 else None, followers=[each[0] for each in copies])
    if unit is None or len(layers) == 1:
        return [first]
    return [first, Scaled(*layers[-1], unit=unit, followers=[each[-1] for each in copies])]


def is_new(critic: StackedNetwork) -> bool:
    """Whether its values are still all 0, as ``auto_scale`` starts them, and the user leaves them to us."""
    return all(is_free(part) and not part.any() for part in critic.layers[-1])


@th.no_grad()
def start_below_endless_costs(critics: list[StackedNetwork], rewards: th.Tensor, discounts: th.Tensor) -> None:
    """Where every step has cost the same and no episode has ended, start new critics below the value of going on.

    A network extrapolates the change that it is making. If its values have to fall from 0 to their level, unfamiliar
    states look even worse than familiar ones, and the agent stays where it is. If they have to rise as far, unfamiliar
    states look better, and the agent seeks them out. Rewards that vary are a better guide, and leave the start at 0.

    :param critics: the critics, followed by their copies
    :param rewards: (n_tasks, batch), as are the ``discounts``, which are 0 at terminal states
    """
    if not is_new(critics[0]):
        return
    going_on = rewards / (1 - discounts).clamp(min=1 / _LONGEST_HORIZON)
    highest = going_on.amax(1)
    is_flat = th.isclose(going_on.amin(1), highest, rtol=1e-3, atol=0) & discounts.all(1)
    start = 2 * highest.clamp(max=0) * is_flat
    for critic in critics:
        critic.layers[-1][1][..., : 1 if critic.dueling else None] = start.view(-1, 1, 1)
