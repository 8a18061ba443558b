"""Users' cost keys in SB3's logger, whose writers take only some names."""

import re
import zlib
from urllib.parse import quote

from stable_baselines3.common.logger import Logger

#: SB3's CSV writer does not quote its header, so these characters would shift or split the columns.
_BREAKS_CSV = re.compile(r'[,"\x00-\x1f\x7f-\x9f\u2028\u2029]')
#: What SB3 logs itself under the patterns that costs use.
_TAKEN = {"rollout/ep_rew_mean", "rollout/ep_len_mean", "eval/mean_reward", "eval/mean_ep_length"}
#: SB3's console table cuts longer names, and raises if two of them become equal.
_CONSOLE_WIDTH = 33


def log_key(pattern: str, key: str) -> str:
    """The name under which a figure about a cost is logged.

    :param pattern: such as ``"rollout/ep_{}_mean"``
    :param key: the cost's key in ``info``
    """
    key = _BREAKS_CSV.sub(lambda match: quote(match[0]), key)
    return pattern.format(f"cost:{key}" if pattern.format(key) in _TAKEN else key)


def record_cost(logger: Logger, pattern: str, key: str, value: float) -> None:
    """Log a figure about a cost. Files get its whole name, and the console a short one if the whole does not fit."""
    name = log_key(pattern, key)
    if len(name.partition("/")[2]) <= _CONSOLE_WIDTH:
        logger.record(name, value)
        return
    short = f"{re.sub(r'[^0-9A-Za-z]', '_', key[:8])}~{zlib.crc32(key.encode()):08x}"
    logger.record(name, value, exclude=("stdout", "log"))
    logger.record(pattern.format(short), value, exclude=("csv", "json", "tensorboard"))
