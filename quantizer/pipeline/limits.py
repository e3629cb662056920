"""The policies for `max_error` and `max_size`."""

from collections.abc import Sequence
from dataclasses import replace

from quantizer.calibration.mixed_precision.bit_allocation import estimate_overhead_bytes, select_within_size
from quantizer.errors import OptionError
from quantizer.pipeline.assembly import count_saved_bytes
from quantizer.pipeline.plan import Attempt, Calibrated, Plan, Result
from quantizer.report.report import Report
from quantizer.serialization.directory import SavedModel
from quantizer.util.text import format_bytes, parse_bytes

_MAX_MISSES = 3  # of `max_error`, after which a partition gets the most bits allowed
_MAX_RESTARTS = 2
_NOISE_MARGIN = 1.15  # times the measured squared error, that the next allocation allows for
_ERROR_MARGIN = 0.8  # of the partitions' error that would just meet `max_error`, where the host model amplifies it
_SIZE_MARGIN = 200  # bytes, for numbers in the report that are longer in the next round


def select_allocations(plan: Plan, calibrations: Sequence[Calibrated]) -> list[tuple[int, int]]:
    """Return each active partition's allocation index and estimated size, or nothing if fallbacks exceed `max_size`."""
    if not (max_size := parse_bytes(plan.options.max_size, "max_size")):
        return [(_select_within_error(plan, calibrations[0]), 0)]
    overheads = plan.resources.ranks.broadcast([estimate_overhead_bytes(x.noise.calibration) for x in calibrations])
    indices = select_within_size([x.allocations for x in calibrations], max_size - plan.reserved_bytes - sum(overheads))
    sizes = [size + x.allocations[index].size for size, x, index in zip(overheads, calibrations, indices, strict=True)]
    if (total := plan.reserved_bytes + sum(sizes)) <= max_size:
        return list(zip(indices, sizes, strict=True))
    if plan.history:
        return []
    min_size = format_bytes(total * 1.005 + 50)  # so that it is not rounded down
    raise OptionError(f"max_size={format_bytes(max_size)} cannot be met: the least is {min_size}.")


def _select_within_error(plan: Plan, calibrated: Calibrated) -> int:
    """Return the smallest allocation within `max_error`, by the noise model as corrected by the last measured error."""
    max_error, correction = plan.active[0].options.max_error, 1.0
    if max_error is None or len(plan.misses) == _MAX_MISSES or not plan.retries_left:
        return 0
    estimates = [calibrated.activation_noise + allocation.noise for allocation in calibrated.allocations]
    if plan.misses:
        index, error = plan.misses[-1]
        estimates, correction = estimates[:index], _NOISE_MARGIN * error**2 / estimates[index]
    return max((index for index, estimate in enumerate(estimates) if estimate * correction <= max_error**2), default=0)


def raise_weight_bits(plan: Plan, attempts: Sequence[Attempt]) -> Plan | None:
    """Fit the active partition again with more bits, if it exceeds its `max_error` and can have more."""
    if (max_error := plan.active[0].options.max_error) is None:
        return None
    index, error = attempts[0].allocation_index, attempts[0].result.report.error
    return None if error <= max_error or index == 0 else plan.retry(misses=[*plan.misses, (index, error)])


def meet_max_error(plan: Plan, report: Report) -> Plan | None:
    """Start again with a lower limit for each partition, if the host model amplifies their error past `max_error`."""
    if (max_error := plan.options.max_error) is None or not report.error > max_error:
        return None
    if report.parts_error <= max_error and plan.restart_count < _MAX_RESTARTS and plan.retries_left:
        # The last restart requests so little error that it gets the most bits allowed.
        is_last = plan.restart_count == _MAX_RESTARTS - 1
        fraction = 1e-6 if is_last else _ERROR_MARGIN * report.parts_error / report.error
        options = replace(plan.options, max_error=max_error * fraction)
        first, *others = (replace(partition, options=options) for partition in plan.initial)
        return _restart_plan(replace(plan, active=[first], pending=others, is_placement_final=False))
    raise OptionError(f"max_error={max_error} cannot be met: the widest weights allowed give {report.error:.4f}.")


def meet_max_size(plan: Plan, results: Sequence[Result], saved: SavedModel) -> Plan | None:
    """Start again with the bytes that the estimate missed reserved, if `saved` exceeds `max_size`."""
    max_size = parse_bytes(plan.options.max_size, "max_size")
    if not max_size or (size := count_saved_bytes(saved)) <= max_size:
        return None
    if plan.restart_count < _MAX_RESTARTS and plan.retries_left:
        active = [partition.reset(partition.in_float) for partition in plan.active]
        reserved_bytes = size - sum(result.estimated_size for result in results) + _SIZE_MARGIN
        return _restart_plan(replace(plan, active=active, reserved_bytes=reserved_bytes))
    raise OptionError(f"max_size={format_bytes(max_size)} was exceeded by {size - max_size} bytes. Lower it by that.")


def _restart_plan(plan: Plan) -> Plan | None:
    return plan.retry(finished={}, history=(), restart_count=plan.restart_count + 1)
