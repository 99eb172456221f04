"""The HTML report: one file that holds its data, its script and its style. docs/report.md describes the page."""

from gradcapture.report.contents import write_report
from gradcapture.report.differences import write_diff_report

__all__ = ["write_diff_report", "write_report"]
