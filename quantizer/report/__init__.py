"""The report: where the error comes from, and which overrides would lower it."""

from quantizer.report.report import Report

__all__ = ["Report"]
