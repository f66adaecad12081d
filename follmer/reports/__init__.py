"""Pages and pictures that need no script, font or network."""

from follmer.reports.page import write_report

__all__ = ["write_report"]
