"""Laying results out, once for each medium: `terminal.py` and `description.py` as text, and `page/` as HTML."""

from torch2tfl.report.description import print_description
from torch2tfl.report.progress import working
from torch2tfl.report.terminal import print_failure, print_json, print_notice, print_outcome, print_table, print_text
