"""The subcommands' argument parser."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from sb3_trust.zoo.errors import UsageError, nearest, require_known


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, and in which a flag added again replaces the earlier one."""

    def __init__(self, **options: Any):
        super().__init__(conflict_handler="resolve", **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(argv)
        if unknown and unknown[0].startswith("-"):
            flag, flags = unknown[0].partition("=")[0], self._option_string_actions
            if "--hyperparams" in flags and not nearest(flag, flags, cutoff=0.75):
                key = flag.lstrip("-").replace("-", "_")
                self.error(f"unknown flag {flag!r}; to set a hyperparameter, write --hyperparams {key}:VALUE")
            require_known("flag", flag, flags)
        if unknown:
            self.error(f"no flag takes {unknown[0]!r}")
        return args
