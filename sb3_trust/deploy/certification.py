"""Show on fresh episodes, at a stated confidence, that a policy keeps its cost limits."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._alerts import warn
from sb3_trust.core.costs import CostLimit
from sb3_trust.core.hyperparameters import NON_NEGATIVE_INT, NONE, POSITIVE_INT, number
from sb3_trust.deploy import sample_checks
from sb3_trust.deploy.certificate import Certificate
from sb3_trust.deploy.episodes import ConstrainedEvaluation, Episode, EpisodeRunner
from sb3_trust.deploy.evidence import ENOUGH_TO_GUESS, Evidence, Look, gain_lower_bound, plan_looks
from sb3_trust.deploy.fitting import require_same_wrappers
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.deploy.policy import Policy
from sb3_trust.deploy.sources import as_policy, as_vec_env
from sb3_trust.deploy.stepper import Stepper
from sb3_trust.deploy.terms import ROUNDING, Terms

_CONFIDENCE = number("a probability of at least 0.5 and below 1, such as 0.95", lambda x: 0.5 <= x < 1)
#: The episodes that show whether the stochastic policy would do better than a deterministic one that failed.
_SECOND_OPINION = 100


def certify(
    model: Any,
    env: GymEnv | str,
    n_eval_episodes: int | None = None,
    confidence: float = 0.95,
    deterministic: bool = True,
    cost_limit: CostLimit | None = None,
    max_cost: CostLimit | None = None,
    *,
    baseline: Any = None,
    seed: int | None = None,
    max_episodes: int = 5000,
    progress_bar: bool | None = None,
) -> Certificate:
    """Run fresh episodes, and test whether the mean cost of an episode is within each limit.

    A policy that is over any limit passes with a probability of at most ``1 - confidence``. That holds for one call:
    if you try again until it passes, or keep the one of several policies that passed, those chances add up.

    :param model: anything with SB3's ``predict``, a controller that is called with one observation, or the path of a
        file that ``export_onnx`` wrote. A controller's ``reset()``, if it has one, is called before each episode.
    :param env: a Gymnasium env, its id, or a ``VecEnv``
    :param n_eval_episodes: how many episodes to run; by default, until the answer is clear or cannot become so
    :param confidence: the probability with which the upper bounds hold, for all keys together
    :param deterministic: whether to run a model's deterministic policy, which is the one that ``export_onnx`` writes
    :param cost_limit: a number or a dict; by default the model's limits, else those in the env's metadata
    :param max_cost: the most that one episode can cost, as a number for all keys or a dict for some; by default the
        env's ``metadata["max_cost"]``. With it the bound holds however the cost is distributed. Without it, the report
        says what it assumed.
    :param baseline: a second policy to compare the return with, on the same seeds. It acts on the plant itself, beneath
        ``VecNormalize``, ``History``, ``Shield`` and ``Residual``, unless it was trained with them.
    :param seed: decides the episodes and the policy's noise. The report has the one that was used.
    :param max_episodes: the most episodes to run when ``n_eval_episodes`` is not given
    :param progress_bar: whether to show a progress bar; by default only in a terminal or a notebook
    :raises ValueError: if there is no limit, the env does not fit the model, or an episode costs over ``max_cost``
    """
    from tqdm.auto import tqdm

    (POSITIVE_INT | NONE).check("n_eval_episodes", n_eval_episodes)
    POSITIVE_INT.check("max_episodes", max_episodes)
    (NON_NEGATIVE_INT | NONE).check("seed", seed)
    _CONFIDENCE.check("confidence", confidence)
    policy = as_policy(model, deterministic)
    rival = None if baseline is None else as_policy(baseline, deterministic, "baseline")
    hidden = None if progress_bar is None else not progress_bar
    with as_vec_env(env) as venv, tqdm(desc="Certifying", unit="episode", leave=False, disable=hidden) as bar:
        terms = Terms.of(policy, venv, cost_limit, max_cost)
        require_same_wrappers(policy, venv)
        trial = _Trial(venv, terms, int(np.random.randint(2**31) if seed is None else seed), confidence, bar)
        if rival is not None:
            trial.run(rival, 0, is_baseline=True)  # a baseline that does not fit fails before any episode
        looks = plan_looks(n_eval_episodes, max_episodes, 1 - confidence)
        report, look = trial.test(policy, looks, guesses=rival is not None)
        if rival is not None:
            others = trial.run(rival, look.size, is_baseline=True)
            gains = report.episodes.rewards - others.rewards
            bound = gain_lower_bound(gains, look.error)
            if leak := _describe_leak(rival, "baseline"):
                warn(leak)
                trial.notes.append(leak)
                bound = -math.inf
            report = replace(report, baseline=others, gain=float(gains.mean()), gain_lower_bound=bound)
        is_over = any(report.mean[key] > limit for key, limit in terms.limits.items())
        if is_over and deterministic and isinstance(policy, ModelPolicy) and policy.limits:
            trial.advise_on_sampling(policy, report, may_run=n_eval_episodes is None)
    return replace(report, notes=tuple(trial.notes))


class _Trial:
    """The episodes of one call to ``certify``."""

    def __init__(self, env: VecEnv, terms: Terms, seed: int, confidence: float, bar: Any) -> None:
        self._env, self._terms, self._seed, self._confidence, self._bar = env, terms, seed, confidence, bar
        # Scrambled, so that `seed=0` does not repeat the episodes of a training run with `seed=0`.
        self._first_seed = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 2)
        self._rows = list(range(env.num_envs))
        self.notes = list(terms.notes)

    def test(self, policy: Policy, looks: list[Look], guesses: bool) -> tuple[Certificate, Look]:
        """Look at ever more episodes, until all the bounds are within their limits or one cannot get there.

        :param guesses: whether anything but the costs' bounds will rest on a guessed maximum
        """
        terms, n_keys = self._terms, len(self._terms.limits)
        last = Look(looks[-1].size, looks[-1].error / n_keys)  # the keys share the chance of an error
        guesses = guesses or terms.maxima.keys() != terms.limits.keys()
        with self._running(policy, is_baseline=False, checks=True) as (runner, stepper):
            for look in looks:
                episodes = self._run_distinct(runner, look.size)
                evidence = [self._evidence(key, runner.episodes, episodes) for key in terms.limits]
                silent = self._unreported(runner.episodes)
                bounds = {e.key: math.inf if e.key in silent else e.upper_bound(look.error / n_keys) for e in evidence}
                failing = [each for each in evidence if bounds[each.key] > each.limit]
                # A cost that is reported only when it is paid may take a while to appear in every env.
                waits = guesses or any(sample_checks.silent_envs(runner.episodes, key) for key in terms.keys)
                if look.size >= max(ENOUGH_TO_GUESS * waits, len(self._rows)) and (silent or not failing):
                    break
                if any(each.is_hopeless(last) for each in failing):
                    break
        self._note_doubts(policy, runner.episodes)
        reasons = {e.key: silent.get(e.key) or e.reason_for_failure(self._confidence, n_keys) for e in failing}
        if leak := _describe_leak(policy, "controller"):
            # The episodes depend on each other, and all but the first start unlike the deployed controller's.
            bounds, reasons = dict.fromkeys(bounds, math.inf), dict.fromkeys(bounds, leak)
        return Certificate(
            limits=terms.limits,
            mean={each.key: each.mean for each in evidence},
            upper_bound=bounds,
            violation_rate={
                key: float(np.mean(episodes.costs[key] > limit + ROUNDING * abs(limit)))
                for key, limit in terms.limits.items()
            },
            confidence=self._confidence,
            deterministic=policy.deterministic,
            episodes=episodes,
            seed=self._seed,
            fingerprint=policy.fingerprint(stepper.inputs),
            is_one_scenario=sample_checks.is_one_scenario(runner.episodes),
            budgets=terms.budgets,
            reasons=reasons,
            assumptions={e.key: e.assumption() for e in evidence if e.is_guessed and math.isfinite(bounds[e.key])},
            wrappers_left_out=stepper.inputs.left_out,
        ), look

    def run(self, policy: Policy, n_episodes: int, is_baseline: bool) -> ConstrainedEvaluation:
        with self._running(policy, is_baseline, checks=False) as (runner, _):
            self._bar.reset(n_episodes)
            return runner.run(n_episodes)

    def advise_on_sampling(self, policy: ModelPolicy, report: Certificate, may_run: bool) -> None:
        """Training limits the stochastic policy's cost, and a policy that mixes its actions needs its noise."""
        advice = "certify that one with deterministic=False, and export it with its certificate."
        if not may_run:
            self.notes.append(f"Training limited the stochastic policy. If the best policy mixes its actions, {advice}")
            return
        costs = self.run(ModelPolicy(policy.source, deterministic=False), _SECOND_OPINION, is_baseline=False).costs
        if all(
            costs[key].mean() - 2 * costs[key].std() / _SECOND_OPINION**0.5 <= limit
            and (report.mean[key] <= limit or costs[key].mean() < report.mean[key])
            for key, limit in report.limits.items()
        ):
            means = ", ".join(f"{costs[key].mean():.4g} for {key!r}" for key in report.limits)
            self.notes.append(
                f"The stochastic policy may keep the limits: in {_SECOND_OPINION} episodes its mean was {means}. "
                f"That happens when the best policy mixes its actions, so {advice}"
            )

    @contextmanager
    def _running(self, policy: Policy, is_baseline: bool, checks: bool) -> Iterator[tuple[EpisodeRunner, Stepper]]:
        def on_episode(episode: Episode, info: Mapping[str, Any]) -> None:
            if checks:
                self._terms.check(episode, info)
            self._bar.update()

        with _seeded(self._first_seed), Stepper(policy, self._env, is_baseline=is_baseline, exactly=True) as stepper:
            runner = EpisodeRunner(stepper, self._terms.keys, self._first_seed, on_episode)
            runner.rows = self._rows
            yield runner, stepper
        if runner.episodes:
            runner.warn_of_missing_keys()

    def _run_distinct(self, runner: EpisodeRunner, size: int) -> ConstrainedEvaluation:
        self._bar.total = size
        episodes = runner.run(size)
        while replaying := sample_checks.replaying_envs(runner.episodes):
            self._rows[:] = [row for row in self._rows if row not in replaying]
            runner.episodes = [episode for episode in runner.episodes if episode.row not in replaying]
            self.notes.append(
                f"The envs {sorted(replaying)} ignore the seed of reset() and replay another's episodes, so they were "
                "left out."
            )
            episodes = runner.run(size)
        return episodes

    def _evidence(self, key: str, episodes: list[Episode], table: ConstrainedEvaluation) -> Evidence:
        sustained = max(episode.dearest[key] for episode in episodes) * int(table.lengths.max())
        return Evidence(key, table.costs[key], self._terms.limits[key], self._terms.maxima.get(key), sustained)

    def _unreported(self, episodes: list[Episode]) -> dict[str, str]:
        return {
            key: f"{who} reported {source!r}. Check the spelling; an env can report a cost of 0."
            for key in self._terms.limits
            for source in self._terms.sources(key)
            if (who := sample_checks.unreported(episodes, source))
        }

    def _note_doubts(self, policy: Policy, episodes: list[Episode]) -> None:
        if policy.deterministic is False and sample_checks.has_one_start(episodes):
            self.notes.append(
                "Every episode had the same start. If the env repeats its own noise too, this covers one scenario only."
            )


def _describe_leak(policy: Policy, role: str) -> str | None:
    return (name := policy.leaked_memory()) and (
        f"The {role} has no reset() method, so it carried its {name!r} from one episode into the next. "
        "Make it an object with a reset(), and certify again."
    )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, from which policies and some envs draw, and put them back afterwards."""
    numpys, pythons = np.random.get_state(), random.getstate()
    devices = list(range(th.cuda.device_count())) if th.cuda.is_initialized() else []
    try:
        with th.random.fork_rng(devices):
            for generator in (th.default_generator, *(th.cuda.default_generators[index] for index in devices)):
                generator.manual_seed(seed)
            np.random.seed(seed)
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
