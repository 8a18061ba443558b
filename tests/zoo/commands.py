"""Running the command in this process, and reading what it left."""

import json
import re
from pathlib import Path

from sb3_trust.zoo.cli import main


def train(algo, env, *flags):
    """Train, and give the run's folder."""
    before = set(Path().glob("logs/*/*"))
    argv = ["train", "--algo", algo, "--env", env, "--seed", "1", "--verbose", "0", "--device", "cpu", *flags]
    assert main(argv) == 0
    return next(iter(set(Path().glob("logs/*/*")) - before), None)


def enjoy(capsys, algo, env, *flags):
    capsys.readouterr()
    assert main(["enjoy", "--algo", algo, "--env", env, "-f", "logs", "--no-render", *flags]) == 0
    return capsys.readouterr().out


def model_file(folder):
    return folder / f"{folder.name.rpartition('_')[0]}.zip"


def record(folder):
    return json.loads((folder / "run.json").read_text())


def printed(name, output):
    return [float(number) for number in re.findall(rf"Episode {name}: (-?[\d.]+)", output)]


def error_line(capsys, *argv):
    assert main(list(argv)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert not list(Path().glob("logs/*/*"))
    return line
