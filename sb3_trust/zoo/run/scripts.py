"""RL Zoo's ``ExperimentManager`` in a user's own script. The ``sb3-trust`` command needs none of this."""

from typing import Any

from rl_zoo3.exp_manager import ExperimentManager

from sb3_trust.zoo.run.manager import Manager


def extend_experiment_manager() -> None:
    """Make each new ``ExperimentManager`` a ``Manager``. Subclasses of the user's own stay as they are.

    RL Zoo has no hook for another manager, and a script has usually imported the class by now, so rebinding its name
    would not reach that script.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(Manager if cls is ExperimentManager else cls)

    ExperimentManager.__new__ = staticmethod(new)  # type: ignore[method-assign]
