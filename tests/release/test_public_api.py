"""The public names and signatures are pinned in public_api.txt.

After a deliberate addition, rewrite that file with `python -m tests.release.test_public_api`. A line may gain optional
arguments; none may go, and no argument may move or change its name.
"""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import gymnasium as gym

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".trust_region", ".acer", ".soft_q", ".imitation", ".demos", ".envs", ".zoo"]
MODULES += [".common.evaluation", ".common.callbacks", ".sac", ".storage", ".offline"]


def signature(function):
    def bare(parameter):
        default = parameter.default
        if callable(default) and default is not parameter.empty:
            default = default.__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([bare(parameter) for parameter in inspect.signature(function).parameters.values()]))


def ours(thing):
    return getattr(thing, "__module__", "").startswith("sb3_trust")


def describe(name, thing):
    if not ours(thing):
        return [name]
    lines = [name + signature(thing.__init__ if inspect.isclass(thing) else thing)]
    if inspect.isclass(thing):
        members = {member for parent in thing.__mro__ if ours(parent) for member in vars(parent)}
        # A released method stays pinned when we stop overriding it, and inherit SB3's.
        pinned = (line.partition("(")[0].rpartition(".") for line in PINNED.read_text(encoding="utf-8").splitlines())
        members |= {member for owner, _, member in pinned if owner == name}
        for member in sorted(member for member in members if not member.startswith("_")):
            value = getattr(thing, member)
            lines.append(f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else ""))
    return lines


def surface():
    lines, described = [], set()
    for module in (importlib.import_module("sb3_trust" + suffix) for suffix in MODULES):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            lines += [path] if id(thing) in described else describe(path, thing)
            described.add(id(thing))
    return lines + sorted(env_id for env_id in gym.registry if env_id.startswith("sb3_trust/"))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert surface() == PINNED.read_text(encoding="utf-8").splitlines()


def test_importing_the_package_loads_nothing_slow_or_optional():
    code = "import sys, stable_baselines3; old = set(sys.modules); import sb3_trust; print(*set(sys.modules) - old)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    heavy = {"rl_zoo3", "dask", "pyarrow", "scipy", "mujoco", "minari", "imitation", "matplotlib", "pandas", "optuna"}
    assert "sb3_trust.trust_region" in added
    assert not heavy & {module.split(".")[0] for module in added}


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
