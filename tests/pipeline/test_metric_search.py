"""The order of the precision steps and the search over them, without any model."""

import math

from hypothesis import given
from hypothesis import strategies as st

from quantizer.calibration.mixed_precision.precision_steps import Change, PrecisionChoices, merge_settings, rank_steps
from quantizer.pipeline.metric_search import MAX_TRIALS, select_steps

GAINS = st.lists(st.floats(1e-12, 1), max_size=200).map(lambda gains: sorted(gains, reverse=True))


def run_search(gains, measure_drop, max_drop):
    """Return the trials' drops, and the steps that the pipeline would return."""
    drops, steps = {}, range(0)
    while steps is not None:
        assert steps not in drops and 0 <= steps.start <= steps.stop <= len(gains)
        drops[steps] = measure_drop(steps)
        steps = select_steps(gains, drops, max_drop)
    return drops, next((steps for steps in reversed(drops) if drops[steps] <= max_drop), None)


@given(GAINS, st.sampled_from([0, 0.01, 0.5]), st.data())
def test_any_metric_ends_in_few_trials_with_the_smallest_that_passed(gains, max_drop, data):
    values = st.floats(-0.1, 1) | st.just(math.inf)
    drops, best = run_search(gains, lambda steps: data.draw(values), max_drop)
    assert len(drops) <= MAX_TRIALS
    if best is None:
        assert range(len(gains)) in drops
    else:
        assert len(best) == min(len(steps) for steps in drops if drops[steps] <= max_drop)


@given(st.integers(1, 100), st.floats(0.8, 1), st.floats(0.01, 0.9), st.sampled_from([0.5, 1]))
def test_metric_that_follows_the_error_gets_nearly_the_fewest_steps(count, decay, max_drop, exponent):
    gains = [decay**index for index in range(count)]

    def measure_drop(steps):
        return (sum(gain for index, gain in enumerate(gains) if index not in steps) / sum(gains)) ** exponent

    fewest = next(length for length in range(count + 1) if measure_drop(range(length)) <= max_drop)
    assert fewest <= len(run_search(gains, measure_drop, max_drop)[1]) <= 8 / 7 * fewest


def test_step_that_alone_matters_to_the_metric_is_isolated():
    gains = [0.8**index for index in range(30)]
    assert run_search(gains, lambda steps: float(9 not in steps), 0.01)[1] == range(9, 10)


def test_steps_are_ranked_by_gain_for_cost_across_partitions():
    def make_choices(*changes):
        return PrecisionChoices(changes, layer_count=2, weight_bytes=100, time=1.0)

    def make_changes(name, gain, size):
        return [
            Change({name: {"weight_bits": 8}}, 0.99 * gain, 1, size),
            Change({name: {"skip": True}}, gain, 1, 7 * size),
        ]

    float_compute = [Change({"small": {"weights_only": True}}, 1e-9, 1)]
    first = make_choices(make_changes("large", 1.5, 190), make_changes("small", 1.0, 5), float_compute)
    steps = rank_steps({"first": first, "second": make_choices(make_changes("minor", 0.1, 5))})
    assert [(x.partition, *x.settings) for x in steps[:3]] == [
        ("first", "small"),
        ("first", "large"),
        ("second", "minor"),
    ]
    assert [x.settings for x in steps[3:]] == [{name: {"skip": True}} for name in ("small", "minor", "large")]
    assert math.isclose(sum(step.gain for step in steps), 2.6 + 1e-9, rel_tol=1e-12)


def test_merged_settings_never_lower_a_precision():
    settings = {"a": {"weight_bits": 8, "activation_bits": 16, "dynamic": True}}
    assert merge_settings(settings, {"a": {"weight_bits": 4, "activation_bits": 8}}) == settings
    assert merge_settings(settings, {"a": {"skip": True}}) == {"a": {"activation_bits": 16, "skip": True}}
