"""The order of a table's rows in time, and where one row does not follow the one before."""

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.demos.files import Refusal
from sb3_trust.demos.steps import CLOCKS, FLAGS, LABELS, Steps


class Order:
    """Brings each episode's rows together, and sorts them by the step number, or else by the time.

    The masks run over ``rows``, and say what follows each: the end of its episode's rows (``is_last``), a jump of a
    clock (``gaps``), a step number that starts anew (``restarts``), or a row that could not be placed (``holes``).
    """

    def __init__(self, steps: Steps) -> None:
        columns = steps.columns
        labels = [columns[name] for name in LABELS if name in columns]
        # A "timestep" that never changes is the length of a step, not its number.
        clocks = {name: columns[name] for name in CLOCKS if name in columns}
        clocks = {name: clock for name, clock in clocks.items() if np.fmax.reduce(clock) > np.fmin.reduce(clock)}
        is_lost = steps.any(map(np.isnan, [*labels, *clocks.values()]))
        self.rows = np.flatnonzero(~is_lost)
        groups = np.zeros(len(self.rows), np.int64)
        for values in labels:
            groups = _number_by_first_row(groups * len(groups) + _number_by_first_row(values[self.rows]))
        self.rows, groups = self.rows[np.argsort(groups, kind="stable")], np.sort(groups)
        self.is_last = np.diff(groups, append=-1) != 0
        self.holes = np.diff(is_lost.cumsum()[self.rows], append=is_lost.sum()) > 0
        self.gaps, self.restarts = np.zeros((2, len(groups)), bool)
        self._ends = steps.any(columns[name] == 1 for name in FLAGS if name in columns and name != "starts")
        for index, name in enumerate(clocks):
            self._follow(steps, name, None if index else groups)
        self.is_kept = np.array_equal(self.rows, np.arange(len(steps)))

    def _follow(self, steps: Steps, name: str, groups: np.ndarray | None) -> None:
        """:param groups: of the rows, if this clock is to sort them"""
        clock, rows = steps.columns[name].astype(np.float64), self.rows
        gaps, n_odd = self._irregular(clock, rows, self._ends)
        if groups is not None and (np.diff(clock[rows], append=0) < 0)[~self.is_last].any():
            # A clock also falls where it starts anew or summer time ends. Sorting would then only interleave the rows.
            by_clock = rows[np.lexsort((clock[rows], groups))]
            repeats = (np.diff(clock[by_clock], append=0) == 0)[~self.is_last].any()
            if (self._irregular(clock, by_clock)[1], repeats) < (self._irregular(clock, rows)[1], True):
                rows, (gaps, n_odd) = by_clock, self._irregular(clock, by_clock, self._ends)
        restarts = gaps & (np.roll(clock[rows], -1) == clock[rows].min()) & (name == "step")
        n_odd -= int(np.count_nonzero(restarts & (clock[rows] > clock[rows].min())))
        if 2 * n_odd > np.count_nonzero(~self.is_last):
            problem = (
                f"the {name} column repeats or jumps at most rows, as at {steps.row_name(rows[gaps.argmax() + 1])}. "
                "If episodes are interleaved, give each its own value in an episode column. If it is no clock, pass "
                f"columns={{{name!r}: None}}."
            )
            if name == "step":
                raise Refusal(problem)
            warn(f"The demonstrations keep their order, and are not checked for gaps: {problem}")
            return
        self.holes &= rows is self.rows
        self.rows, self.gaps, self.restarts = rows, self.gaps | gaps & ~restarts, self.restarts | restarts

    def _irregular(self, clock: np.ndarray, rows: np.ndarray, ends: np.ndarray | None = None) -> tuple[np.ndarray, int]:
        """After which rows the clock stands, falls or skips a step, and how many intervals are unlike the usual one."""
        intervals = np.diff(clock[rows], append=0)
        counts = ~self.is_last if ends is None else ~self.is_last & ~ends[rows]
        rising = intervals[counts & (intervals > 0)]
        usual = np.quantile(rising, 0.5, method="lower") if len(rising) else np.inf
        gaps = counts & ((intervals <= 0) | (intervals > 1.5 * usual))
        return gaps, int(np.count_nonzero(gaps | counts & (intervals < usual / 2)))


def _number_by_first_row(labels: np.ndarray) -> np.ndarray:
    """The labels as 0, 1, ..., in the order in which they first appear."""
    heads = np.flatnonzero(np.append(True, labels[1:] != labels[:-1])[: len(labels)])
    _, first, inverse = np.unique(labels[heads], return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse].repeat(np.diff(heads, append=len(labels)))
