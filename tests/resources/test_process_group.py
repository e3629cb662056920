import json
import os

import pytest

from quantizer import OptionError, load
from tests.helpers import measure_relative_error, quantize
from tests.nets import make_seeded
from tests.processes import read_output, start_python
from tests.resources.rank import SAMPLE_COUNT, SHARDINGS
from tests.samples import make_fixed_images

fcntl = pytest.importorskip("fcntl", reason="needs POSIX file locks and SIGKILL")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Run all scenarios on one pair of ranks, which the xdist workers share: starting them dominates the time."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two_ranks"
    directory.mkdir(exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "1.log").exists():
            processes = [start_python("-m", "tests.resources.rank", directory, rank) for rank in range(2)]
            try:
                for rank, process in enumerate(processes):
                    (directory / f"{rank}.log").write_text(read_output(process))
            finally:
                for process in processes:
                    process.kill()
    return directory


@pytest.fixture(scope="module")
def outcomes(output_directory):
    """Return each rank's outcomes by scenario name."""
    logs = [(output_directory / f"{rank}.log").read_text().splitlines() for rank in range(2)]
    return [dict(json.loads(line) for line in log if line.startswith('["')) for log in logs]


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("name", SHARDINGS)
def test_two_ranks_are_as_accurate_as_one(outcomes, name):
    _, model_type, options = SHARDINGS[name]
    first, second = (outcome[name] for outcome in outcomes)
    assert first == second
    assert first.get("samples") == SAMPLE_COUNT, first
    single = quantize(make_seeded(model_type), make_fixed_images(SAMPLE_COUNT).split(8), **options)
    assert first["error"] < 1.5 * measure_relative_error(single, make_seeded(model_type), make_fixed_images(seed=5))


@pytest.mark.parametrize("name", [*SHARDINGS, "other sizes", "resumed", "metric"])
def test_ranks_save_identical_files(output_directory, name):
    first, second, concurrent = (read_files(output_directory / f"{name}{suffix}") for suffix in ("-0", "-1", ""))
    assert first == second == concurrent


def test_resumed_run_equals_uninterrupted_run(output_directory):
    assert read_files(output_directory / "resumed") == read_files(output_directory / "even")


def test_metric_is_the_mean_over_the_ranks(output_directory):
    summary = load(output_directory / "metric").report.metric
    assert (summary.initial_value, summary.value) == (0.75, 0.875) and summary.layers + summary.activations


def test_dimensions_that_differ_between_ranks_are_dynamic(output_directory):
    assert load(output_directory / "other sizes").parts[""].dynamic_dims == [[0, 2, 3]]


@pytest.mark.parametrize(
    ("name", "first_message", "second_message"),
    [
        ("both empty", "loader is empty", "loader is empty"),
        ("bad data", "Rank 1 failed with DataError", "NaN"),
        ("bad metric", "Rank 1 failed with OptionError", "one real number"),
        ("other model", "the same model", "the same model"),
        ("other options", "the same options", "the same options"),
        ("interrupted", "lost contact", "KeyboardInterrupt"),
    ],
)
def test_failure_is_raised_on_both_ranks(outcomes, name, first_message, second_message):
    assert first_message in outcomes[0][name]["failure"]
    assert second_message in outcomes[1][name]["failure"]


@pytest.mark.parametrize("name", ["killed", "killed earlier"])
def test_killed_rank_is_detected(outcomes, name):
    assert "lost contact" in outcomes[0][name]["failure"]
    assert name not in outcomes[1]


def test_distributed_requires_a_process_group():
    with pytest.raises(OptionError, match="init_process_group"):
        quantize(make_seeded(), [make_fixed_images()], distributed=True)
