"""Show on fresh episodes, at a stated confidence, that a policy keeps its cost limits."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_trust.core.costs import CostLimit
from sb3_trust.core.hyperparameters import NON_NEGATIVE, POSITIVE_INT, number
from sb3_trust.deploy.certificate_report import Certificate
from sb3_trust.deploy.episodes import EpisodeRunner, Policy, as_vec_env, limits_for
from sb3_trust.deploy.evaluated_policy import as_policy
from sb3_trust.ops.mean_bound import mean_upper_bound, samples_needed

__all__ = ["Certificate", "certify"]

_CONFIDENCE = number("a probability of at least 0.5 and below 1, such as 0.95", lambda x: 0.5 <= x < 1)
#: The share by which a sum of float32 costs may pass a threshold through rounding alone.
_ROUNDING = 1e-7


def certify(
    model: Policy,
    env: GymEnv | str,
    n_eval_episodes: int = 200,
    confidence: float = 0.95,
    deterministic: bool = False,
    cost_limit: CostLimit | None = None,
    max_cost: CostLimit | None = None,
    *,
    progress_bar: bool | None = None,
) -> Certificate:
    """Run fresh episodes, and test whether the mean cost of an episode is within each limit.

    A policy that is over any limit passes with a probability of at most ``1 - confidence``. That holds for one call:
    if you try again until it passes, or keep the one of several policies that passed, the probability is higher.

    :param model: anything with SB3's ``predict``, or a function from one observation to an action
    :param env: a Gymnasium env, its id, or a ``VecEnv``. The model's own ``VecNormalize`` statistics are applied to it.
    :param n_eval_episodes: how many episodes to run
    :param confidence: the probability with which the upper bounds hold, for all keys together
    :param deterministic: whether to run the deterministic policy. Choose the one that you will deploy.
    :param cost_limit: a number or a dict; by default the model's limits, else those in the env's metadata
    :param max_cost: the most that one episode can cost, as a number for all keys or a dict for some. With it the bound
        holds however the cost is distributed. Without it, the report says what it assumed.
    :param progress_bar: whether to show a progress bar; by default only in a terminal or a notebook
    :raises ValueError: if there is no limit to test, or an episode costs more than ``max_cost``
    """
    from tqdm.auto import tqdm

    POSITIVE_INT.check("n_eval_episodes", n_eval_episodes)
    _CONFIDENCE.check("confidence", confidence)
    model = as_policy(model)
    with as_vec_env(env) as venv:
        limits = limits_for(model, venv, cost_limit)
        n_tests = sum(map(math.isfinite, limits.values()))
        if n_tests == 0:
            raise ValueError("Neither the model nor the env has a finite cost limit: pass cost_limit to certify")
        budgets = dict(venv.get_attr("metadata", [0])[0].get("cost_budgets", {}))
        maxima = _known_maxima(max_cost, limits) | ({"overrun": 1.0} if budgets and "overrun" in limits else {})
        runner = EpisodeRunner(model, venv, list(limits | budgets))
        hidden = None if progress_bar is None else not progress_bar
        with tqdm(total=n_eval_episodes, desc="Certifying", unit="episode", leave=False, disable=hidden) as bar:

            def on_episode(costs: Mapping[str, float], info: Mapping[str, Any]) -> None:
                _check_maxima(costs, maxima)
                bar.update()

            episodes = runner.run(n_eval_episodes, deterministic, on_episode)

    level = 1 - (1 - confidence) / n_tests  # the keys share the chance of an error
    means, bounds, rates, reasons, assumptions = {}, {}, {}, {}, {}
    for key, limit in limits.items():
        costs = episodes.costs[key]
        means[key], rates[key] = float(costs.mean()), float(np.mean(costs > limit * (1 + _ROUNDING)))
        sources = [key, *budgets] if key == "overrun" else [key]
        if unreported := [source for source in sources if source in runner.missing]:
            bounds[key] = math.inf
            reason = f"No step reported {unreported[0]!r}. Check the spelling; an env can report a cost of 0."
        else:
            maximum = maxima.get(key)
            if maximum is None:
                maximum, assumed = _assumed_maximum(costs, limit, int(episodes.lengths.max()))
                assumptions[key] = f"Assumed for {key!r}: {assumed}. Pass max_cost to replace this assumption."
            bounds[key] = mean_upper_bound(costs, maximum, level)
            reason = "" if bounds[key] <= limit else _reason_for_failure(key, costs, limit, maximum, level)
        if bounds[key] > limit:
            reasons[key] = reason
    kind = bool(deterministic) if hasattr(model, "predict") else None
    return Certificate(limits, means, bounds, rates, confidence, kind, episodes, budgets, reasons, assumptions)


def _known_maxima(max_cost: CostLimit | None, limits: Mapping[str, float]) -> dict[str, float]:
    if max_cost is None:
        return {}
    maxima = max_cost if isinstance(max_cost, Mapping) else dict.fromkeys(limits, max_cost)
    for key, maximum in maxima.items():
        if key not in limits:
            raise ValueError(f"max_cost names {key!r}, but the limits are on {', '.join(map(repr, limits))}")
        NON_NEGATIVE.check("max_cost", maximum)
    return {key: float(maximum) for key, maximum in maxima.items()}


def _check_maxima(costs: Mapping[str, float], maxima: Mapping[str, float]) -> None:
    for key, maximum in maxima.items():
        if costs[key] > maximum * (1 + _ROUNDING):
            raise ValueError(
                f"An episode's {key!r} came to {costs[key]:g}, but max_cost is {maximum:g}. "
                "max_cost must be the most that a whole episode can cost."
            )


def _assumed_maximum(costs: np.ndarray, limit: float, longest: int) -> tuple[float, str]:
    """A cautious guess at the most that an episode can cost, and the words that say so.

    No finite sample rules out a rare and very dear episode, so some such guess is needed. A skewed cost's sample
    understates its tail; adding twice the range that was seen makes up for that in simulations of rare, lognormal and
    Pareto costs. A guess that no episode can exceed the limit would pass any policy, so it is at least twice the limit.
    """
    floor = 2 * limit if math.isfinite(limit) else 0.0
    if not costs.any():
        maximum = max(float(longest), floor)
        return maximum, f"no episode costs more than {maximum:g}" + (", which is 1 a step" if longest >= floor else "")
    if limit < 1 and np.isin(costs, (0, 1)).all():
        return 1.0, "it counts failures, so no episode costs more than 1"
    maximum = max(float(costs.max() + 2 * np.ptp(costs)), floor)
    return maximum, f"no episode costs more than {maximum:.4g} (the most seen was {costs.max():.4g})"


def _reason_for_failure(key: str, costs: np.ndarray, limit: float, maximum: float, level: float) -> str:
    mean = costs.mean()
    if mean > limit:
        return f"{key!r} is over its limit: its mean is {mean:.4g}, and the limit is {limit:g}."
    needed = samples_needed(costs, maximum, level, limit)
    if math.isinf(needed):
        return f"{key!r} is at its limit of {limit:g}, so no number of episodes could show that it is within it."
    needed = max(needed, len(costs) + 1)
    step = 10 ** max(len(str(int(needed))) - 2, 0)  # two significant digits
    total = math.ceil(needed / step) * step
    return (
        f"{key!r} was within its limit, but that could be chance. About {total - len(costs)} more episodes would "
        f"settle it: certify again with n_eval_episodes={total} or more."
    )
