"""ACER's gradient as the paper states it, with our two safeguards: sample by sample, in float64, by autograd."""

import copy

import numpy as np
import torch as th
from gymnasium import spaces
from torch.distributions import Normal, kl_divergence

from sb3_trust.acer.estimates import OVERSHOOT_COEF


class Categorical:
    """The statistics are the probabilities."""

    units = 1

    def __init__(self, policy, observations):
        self.policy, self.observations = policy, observations
        self.latent_pi, self.latent_vf = policy.mlp_extractor(observations)
        self.statistics = policy.action_net(self.latent_pi).softmax(1)

    def q(self, row):
        advantages = self.policy.advantage_net(self.latent_vf[row])
        return self.policy.value_net(self.latent_vf[row])[0] + advantages - self.statistics[row].detach() @ advantages

    def value(self, row):
        return (self.statistics[row] @ self.q(row)).detach()

    def step(self, row, action, behaviour, noise):
        """Q of the action, ρ and the trace."""
        ratio = (self.statistics[row, action] / behaviour.softmax(0)[action]).item()
        return self.q(row)[action], ratio, min(1, ratio)

    def objective(self, probs, row, action, behaviour, noise, q_ret, q_opc, model):
        c, mu, pi, value = model.correction_term, behaviour.softmax(0), probs.detach(), self.value(row)
        truncated = min(c, pi[action] / mu[action]) * (q_ret - value) * probs[action].log()
        correction = ((pi - c * mu).clamp(min=0) * (self.q(row).detach() - value) * probs.log()).sum()
        return truncated + correction - model.ent_coef * (probs * probs.log()).sum()

    def value_loss(self, row, ratio, q_ret, q):
        return 0

    @staticmethod
    def kl(average, probs):
        return (average * (average / probs).log()).sum()


class Gaussian:
    """The statistics are the means and the log standard deviations."""

    def __init__(self, policy, observations):
        self.policy, self.observations = policy, observations
        latent_pi, latent_vf = policy.mlp_extractor(observations)
        means = policy.action_net(latent_pi)
        self.statistics = th.cat([means, policy.log_std.expand_as(means)], 1)
        self.values = policy.value_net(latent_vf)[:, 0]
        # The trust region measures the means in half-widths of the Box.
        half = th.tensor(policy.action_space.high - policy.action_space.low).flatten() / 2
        self.units = th.cat([half, th.ones_like(half)])

    @staticmethod
    def normal(statistics):
        mean, log_std = statistics.chunk(2)
        return Normal(mean, log_std.exp())

    def draws(self, row, noise):
        pi = self.normal(self.statistics[row].detach())
        return pi.mean + pi.stddev * noise

    def q(self, row, action, noise):
        def advantage(action):
            space = self.policy.action_space
            scaled = self.policy.scale_action(action.numpy().reshape(space.shape).clip(space.low, space.high))
            return self.policy.advantage_net(th.cat([self.observations[row], th.tensor(scaled).flatten()]))[0]

        return self.values[row] + advantage(action) - sum(map(advantage, self.draws(row, noise))) / 5

    def value(self, row):
        return self.values[row].detach()

    def ratio(self, row, action, behaviour):
        log_ratio = self.normal(self.statistics[row]).log_prob(action) - self.normal(behaviour).log_prob(action)
        return log_ratio.sum().exp().item()

    def step(self, row, action, behaviour, noise):
        ratio = self.ratio(row, action, behaviour)
        return self.q(row, action, noise), ratio, min(1, ratio ** (1 / len(action)))

    def objective(self, statistics, row, action, behaviour, noise, q_ret, q_opc, model):
        c, pi, value, draws = model.correction_term, self.normal(statistics), self.value(row), self.draws(row, noise)
        truncated = min(c, self.ratio(row, action, behaviour)) * (q_opc - value) * pi.log_prob(action)
        q, correction = [self.q(row, draw, noise).item() for draw in draws], 0
        for index, draw in enumerate(draws):
            advantage = q[index] - np.mean(np.delete(q, index))
            correction += max(0, 1 - c / self.ratio(row, draw, behaviour)) * advantage * pi.log_prob(draw) / 5
        low, high = (th.tensor(bound).flatten() for bound in (model.action_space.low, model.action_space.high))
        overshoot = (pi.mean - pi.mean.detach().clamp(low, high)) / ((high - low) / 2)
        return (truncated + correction + model.ent_coef * pi.entropy() - OVERSHOOT_COEF * overshoot**2).sum()

    def value_loss(self, row, ratio, q_ret, q):
        target = min(1, ratio) * (q_ret - q.detach()) + self.value(row)
        return 0.5 * (target - self.values[row]) ** 2

    def kl(self, average, statistics):
        return kl_divergence(self.normal(average), self.normal(statistics)).sum()


def project(g, k, delta):
    return g - max(0, (k @ g - delta) / (k @ k)) * k


def loss_gradient(model, runs, noise):
    """The flat gradient that the optimizer should get, before clipping, for flat observations and no `auto_scale`.

    :param noise: (n_rows, 5, d) standard normal draws, for the duelling critic and the bias correction
    """
    kind = Categorical if isinstance(model.action_space, spaces.Discrete) else Gaussian
    observations = th.tensor(runs.observations).double()
    policy = copy.deepcopy(model.policy).double()
    weights = list(policy.parameters())
    now = kind(policy, observations)
    average = kind(copy.deepcopy(model.average_policy).double(), observations).statistics.detach()

    def flat_gradient(scalar):
        parts = th.autograd.grad(scalar / runs.rewards.size, weights, retain_graph=True, materialize_grads=True)
        return th.cat([part.flatten() for part in parts])

    n_steps, n_runs = runs.rewards.shape
    critic_loss = objective = kl = 0
    steps, weighted_errors = [], []
    for run in range(n_runs):
        for t in reversed(range(n_steps)):
            row = t * n_runs + run
            if runs.terminals[t, run]:
                q_ret = q_opc = 0
            elif runs.ends[t, run] or t == n_steps - 1:
                q_ret = q_opc = now.value(runs.next_rows[t, run])
            q_ret, q_opc = (float(runs.rewards[t, run]) + model.gamma * later for later in (q_ret, q_opc))
            action = int(runs.actions[row]) if kind is Categorical else th.tensor(runs.actions[row]).double()
            sample = row, action, th.tensor(runs.behaviour[row]).double(), th.tensor(noise[row])
            q, ratio, trace = now.step(*sample)
            critic_loss += 0.5 * (q_ret - q) ** 2 + now.value_loss(row, ratio, q_ret, q)
            steps.append((sample, q_ret, q_opc))
            error = (q_ret if kind is Categorical else q_opc) - q.item()
            weighted_errors.append((float(error), min(ratio, model.correction_term)))
            q_ret = model.retrace_lambda * trace * (q_ret - q.detach()) + now.value(row)
            q_opc = model.retrace_lambda * (q_opc - q.detach()) + now.value(row)

    errors, importance = np.transpose(weighted_errors)
    lag = np.average(errors, weights=importance)  # the critic's mean error is taken out of the advantages
    for sample, q_ret, q_opc in steps:
        row = sample[0]
        statistics = now.statistics[row].detach().requires_grad_()
        (g,) = th.autograd.grad(now.objective(statistics, *sample, q_ret - lag, q_opc - lag, model), statistics)
        (k,) = th.autograd.grad(now.kl(average[row], statistics), statistics)
        if model.trust_region == "statistics":
            g = project(g * now.units, k * now.units, model.delta) / now.units
        objective += now.statistics[row] @ g
        kl += now.kl(average[row], now.statistics[row])

    ascent = flat_gradient(objective)
    if model.trust_region == "parameters":
        ascent = project(ascent, flat_gradient(kl), model.delta)
    return np.asarray(model.q_coef * flat_gradient(critic_loss) - ascent)
