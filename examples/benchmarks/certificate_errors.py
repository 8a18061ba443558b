"""How often the default `certify` errs, how often it passes a policy with room to spare, and how long it takes.

Arguments name the tables to print: errors, power, gain, time.
"""

import sys
from functools import partial

import numpy as np

from examples.benchmarks.harness import cached, interleaved, one_thread, print_table
from sb3_trust import certify
from tests.deploy.toys import Always, Draws, Pays, idle

N_TRIALS = 300
#: For each key: a function that draws episodes' costs, the cost's mean, and its maximum if it has one.
RARE = (lambda rng, n: 1000.0 * (rng.random(n) < 0.025), 25, 1000)
SKEWED = (lambda rng, n: 1000 * rng.beta(0.1, 3.9, n), 25, 1000)
SAFE = (lambda rng, n: rng.random(n), 10, 1)  # its "mean" only sets its limit, which it is far within
OVER = {
    "A failure in 5% of episodes": {"cost": (lambda rng, n: rng.random(n) < 0.05, 0.05, 1)},
    "1,000 in 2.5% of episodes": {"cost": RARE},
    "Skewed: 1,000 × Beta(0.1, 3.9)": {"cost": SKEWED},
    "Lognormal, σ = 2": {"cost": (lambda rng, n: rng.lognormal(0, 2, n), np.exp(2), None)},
    "Two keys: that rare cost, and a safe one": {"rare": RARE, "safe": SAFE},
    "Two keys: that rare and that skewed cost": {"rare": RARE, "skewed": SKEWED},
}
WITHIN = {
    "A failure rate, under a limit of 20%": {"cost": (lambda rng, n: rng.random(n) < 0.17, 0.17, 1)},
    "Gamma of shape 2": {"cost": (lambda rng, n: rng.gamma(2, size=n), 2, None)},
}


def trials(costs: dict, share_of_limit: float, knows_maximum: bool, has_baseline: bool = False) -> list[float]:
    """The share of passes, or of claims to beat a baseline that is 0.1% better, and the median number of episodes."""
    np.random.seed(0)
    limits = {key: mean / share_of_limit for key, (_, mean, _) in costs.items()}
    maxima = {key: maximum for key, (*_, maximum) in costs.items()} if knows_maximum else None
    _, mean, _ = next(iter(costs.values()))
    env = Draws(base=mean / 1.001, **{key: draw for key, (draw, *_) in costs.items()})
    options = {"cost_limit": limits, "max_cost": maxima, "baseline": Always(0) if has_baseline else None}
    reports = (certify(Always(1), env, **options) for _ in range(N_TRIALS))
    results = [(each.gain_lower_bound > 0 if has_baseline else each.passed, each.n_episodes) for each in reports]
    return [np.mean(results, axis=0)[0], np.median(results, axis=0)[1]]


def cell(name: str, *arguments: object) -> str:
    share, episodes = cached(f"certificate_errors/{name}-{arguments[1:]}", partial(trials, *arguments))
    return f"{share:.1%} ({episodes:,.0f})"


def pass_rows(cases: dict, share_of_limit: float):
    for name, costs in cases.items():
        is_bounded = all(maximum is not None for *_, maximum in costs.values())
        known = cell(name, costs, share_of_limit, True) if is_bounded else "has none"
        yield [name, known, cell(name, costs, share_of_limit, False)]


def time_rows():
    costs = np.random.default_rng(0).gamma(2, size=100_000)
    counts = (1000, 10_000, 100_000)
    times = interleaved({n: partial(certify, idle, Pays(cost=costs), n, cost_limit=3) for n in counts}, repeats=3)
    return [[f"{n:,}", f"{times[n] / times[counts[0]]:.1f}"] for n in counts]


if __name__ == "__main__":
    one_thread()
    tables = sys.argv[1:] or ["errors", "power", "gain", "time"]
    if "errors" in tables:
        print_table(["Cost, 0.1% over its limit", "With `max_cost`", "Without"], pass_rows(OVER, 1.001))
    if "power" in tables:
        print_table(["Cost, at 0.85 of its limit", "With `max_cost`", "Without"], pass_rows(WITHIN, 0.85))
    if "gain" in tables:
        # The policy's reward is minus its cost, so the number of episodes depends on the same luck as the gain.
        rows = ([name, cell(name, costs, 0.7, False, True)] for name, costs in OVER.items() if len(costs) == 1)
        print_table(["Loss in return", "Claims a gain"], rows)
    if "time" in tables:
        print_table(["Episodes", "Time, against the first row's"], time_rows())
