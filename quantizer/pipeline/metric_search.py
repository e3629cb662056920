"""Choose which of the ranked precision steps to evaluate next, from the metric's drops so far."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

MAX_TRIALS = 10  # quantized models that are evaluated
_MAX_MISSES = 4  # after which all steps are tried
_MARGIN = 0.7  # of the squared error that would just meet `max_drop`, if the drop were proportional to it
_MIN_ERROR_RATIO = 1 / 16  # of the squared errors after and before one extrapolation
_TOLERANCE = 8  # bisection ends when at most one step in this many may be unnecessary


def select_steps(gains: Sequence[float], drops: Mapping[range, float], max_drop: float) -> range | None:
    """Return the indices of the steps to evaluate next, or None if the search is over.

    `gains` are the steps' estimated reductions of the squared error. `drops` has the trials so far, in order, and the
    first has no steps. A trial that meets `max_drop` always has fewer steps than an earlier one that did.
    """
    passed = [steps for steps, drop in drops.items() if drop <= max_drop]
    if not passed:
        return _extrapolate_steps(gains, drops, max_drop)
    if len(drops) >= MAX_TRIALS:
        return None
    best = passed[-1]
    prefixes = [x for x in drops if x and x.start == best.start and x.stop < best.stop]
    missed = max(prefixes, key=len, default=range(best.start, best.start))  # all empty ranges are equal
    undecided = range(missed.stop, best.stop)
    if len(undecided) > max(1, len(best) // _TOLERANCE):
        return range(best.start, (undecided.start + undecided.stop) // 2)
    # The metric may not follow the output error. If the last steps gave most of its gain, they may suffice alone.
    is_decisive = drops[missed] >= (drops[range(0)] + drops[best]) / 2
    return undecided if is_decisive and undecided not in drops else None


def _extrapolate_steps(gains: Sequence[float], drops: Mapping[range, float], max_drop: float) -> range | None:
    """Return the fewest steps that should meet `max_drop`, and at least twice as many as in the last trial."""
    last = list(drops)[-1]
    if len(last) == len(gains):
        return None
    if len(drops) >= _MAX_MISSES:
        return range(len(gains))
    ratio = max(_MIN_ERROR_RATIO, _MARGIN * max_drop / drops[last])
    removed = list(itertools.accumulate(gains, initial=0.0))
    count = bisect.bisect_left(removed, removed[-1] - ratio * (removed[-1] - removed[len(last)]))
    return range(min(len(gains), max(count, 2 * len(last), 1)))
