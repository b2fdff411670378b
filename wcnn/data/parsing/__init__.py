"""Parsers of a table's dialect, header, column roles, numbers, labels and timestamps."""
