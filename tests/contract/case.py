"""What the contract suite needs to know of an algorithm."""

import importlib
import inspect
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.contract.toys import ACTIONS, ToyEnv, toy_demonstrations

#: Enough for every case's small settings to update at least twice.
STEPS = 96
#: Cases that add only a loss or a setting to code that another case runs, as PCPO does to CPO's.
VARIANTS = {"TRPO", "PCPO", "SoftQ", "DiscreteSAC-actor", "ASQF", "AIRL", "SQIL", "SQIL-continuous"}


@dataclass
class Case:
    """One line of a family's `contract_cases.py`."""

    algorithm: type
    #: Arguments that make it update within a few steps.
    small: dict = field(default_factory=dict)
    #: The keys of ACTIONS that it serves. Tests that need any one take the first.
    actions: tuple = tuple(ACTIONS)
    #: Whether it learns values, and so must bootstrap at a time limit.
    bootstraps: bool = True
    steps_env: bool = True
    #: Tells apart several cases of one class.
    label: str = ""

    @property
    def name(self):
        return self.algorithm.__name__ + (f"-{self.label}" if self.label else "")

    def takes(self, argument):
        return argument in inspect.signature(self.algorithm.__init__).parameters

    @property
    def imitates(self):
        return self.takes("demonstrations")

    @property
    def replays(self):
        return self.takes("buffer_size")

    def env(self, observation="box", action=None, **kwargs):
        return ToyEnv(observation, action or self.actions[0], **kwargs)

    def data(self, like=None):
        """The `demonstrations` argument, for the algorithms that take one."""
        return {"demonstrations": toy_demonstrations(like or self.env())} if self.imitates else {}

    def model(self, env=None, policy="MlpPolicy", like=None, **kwargs):
        """A small model. `like` is a plain env for the demonstrations, if `env` is not the default kind."""
        kwargs = {"seed": 0, **self.small, **self.data(like), **kwargs}
        return self.algorithm(policy, self.env() if env is None else env, **kwargs)

    def load(self, path, env=None, **kwargs):
        return self.algorithm.load(path, env, **({} if env is None else self.data()), **kwargs)


def all_cases():
    files = sorted(Path(__file__).parents[1].glob("*/contract_cases.py"))
    return [
        case for file in files for case in importlib.import_module(f"tests.{file.parent.name}.contract_cases").CASES
    ]


def for_cases(wanted=lambda case: True):
    """Run a test for every case that `wanted` accepts."""
    return pytest.mark.parametrize("case", [case for case in all_cases() if wanted(case)], ids=lambda case: case.name)


def for_grid(name, values, wanted=lambda case: True, short=()):
    """Run a test for every case and every value. The variants take turns, each with a third of the values.

    :param short: the values that every case takes, on the oldest stack too
    """
    return pytest.mark.parametrize(
        ("case", name),
        [
            pytest.param(
                case,
                value,
                id=f"{case.name}-{getattr(value, '__name__', value)}",
                marks=[pytest.mark.short] * (value in short),
            )
            for row, case in enumerate(filter(wanted, all_cases()))
            for column, value in enumerate(values)
            if case.name not in VARIANTS or value in short or (row + column) % 3 == 0
        ],
    )
