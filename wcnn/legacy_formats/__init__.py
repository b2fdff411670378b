"""Migrations of models from formats 1 and 2. Their readings are unchanged on data without missing values.

The constants in this package are literals, so that a change of a default does not affect them.
"""

from wcnn.legacy_formats.components import restore_format_1_components
from wcnn.legacy_formats.format_1 import load_format_1
from wcnn.legacy_formats.format_2 import convert_format_2

__all__ = ["convert_format_2", "load_format_1", "restore_format_1_components"]
