"""Grade a result from its outputs' metrics, in one sentence."""

import bisect
import math

from quantizer.metrics.output_figures import OutputReport
from quantizer.report.records import ReportData

_VERDICTS = (
    "Good: the quantized model behaves like the float model",
    "Check it on your task: the quantized model differs noticeably from the float model",
    "Poor: the quantized model differs greatly from the float model",
)
# The upper limits of the first two verdicts.
_ERROR_LIMITS, _DISTRIBUTION_ERROR_LIMITS = (0.1, 0.25), (0.25, 0.5)
_KL_LIMITS, _COSINE_DISTANCE_LIMITS = (0.025, 0.15), (0.01, 0.05)


def describe_verdict(report: ReportData) -> str:
    """Return the verdict on the worst output, with that output's metrics."""
    if math.isnan(report.error):
        return "Unknown: the error was not measured. Calibrate on more than one sample."
    outputs = report.outputs or [OutputReport("", "values", report.error)]
    if report.whole_error is not None:
        outputs = [*outputs, OutputReport("", "values", report.whole_error)]
    worst = max(outputs, key=lambda output: (_grade_output(output), output.kl_divergence is not None, output.error))
    return f"{_VERDICTS[_grade_output(worst)]} ({describe_metrics(worst)})."


def describe_metrics(output: OutputReport) -> str:
    if output.kl_divergence is not None:
        return f"top-1 agreement {output.top1_agreement:.1%}, KL divergence {output.kl_divergence:.2g}"
    if output.cosine is not None:
        return f"cosine similarity {output.cosine:.4f}"
    return f"error {output.error:.2%}"


def _grade_output(output: OutputReport) -> int:
    """Return an index into `_VERDICTS`. The relative error counts too, since nearly constant outputs always agree."""
    if output.kl_divergence is not None:
        metrics = [(_KL_LIMITS, output.kl_divergence), (_DISTRIBUTION_ERROR_LIMITS, output.error)]
    else:
        metrics = [(_ERROR_LIMITS, output.error), (_COSINE_DISTANCE_LIMITS, 1 - (output.cosine or 1))]
    return max(bisect.bisect_left(limits, value) for limits, value in metrics)
