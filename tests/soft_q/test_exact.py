"""Each class ends at the exact soft policy, on problems where a wrong discount or temperature would show."""

import pytest

from sb3_trust.soft_q import DiscreteSAC, SoftQ
from tests.exact.soft_runs import distral_distances, single_task_distances


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [(DiscreteSAC, {}), (DiscreteSAC, {"use_actor": True}), (SoftQ, {})],
    ids=["actor-free", "actor", "SoftQ"],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_single_task_learner_finds_the_soft_optimal_policy(algorithm, kwargs, masked):
    distances = single_task_distances(algorithm, seed=0, steps=10_000, masked=masked, **kwargs)
    assert distances.learnt < 0.05 < min(distances.myopic, distances.hotter)


@pytest.mark.parametrize(("alpha", "masked"), [(0, False), (0.5, True), (1, False)])
def test_distral_finds_the_fixed_point_of_the_task_policies_and_the_distilled_one(alpha, masked):
    distances = distral_distances(alpha, seed=0, steps=30_000, masked=masked)
    assert distances.learnt < 0.05 < distances.myopic
    # Without an entropy bonus, tasks that agree are greedy at any temperature.
    assert alpha == 1 or distances.hotter > 0.05
