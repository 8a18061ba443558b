"""Train one model, or tune its hyperparameters, with RL Zoo's flags and files."""

from collections.abc import Sequence
from pathlib import Path

from sb3_trust.zoo.errors import UsageError, own_errors_as_usage
from sb3_trust.zoo.run.flags import check_names, check_training_flags, train_with, training_parser
from sb3_trust.zoo.run.manager import Manager


def main(argv: Sequence[str]) -> int:
    args = training_parser("train", __doc__).parse(argv)
    check_names([args.algo], [args.env], args.gym_packages)
    check_training_flags(args)
    if args.seed >= 2**32:
        raise UsageError(f"--seed must be below 2**32, not {args.seed}")
    if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
        raise UsageError(f"--trained-agent names {args.trained_agent!r}, which is not a .zip file")
    try:
        with own_errors_as_usage():
            train_with(args, Manager)
    except UsageError as error:
        if args.verbose >= 2:
            raise error.__cause__ or error from None
        raise
    return 0
