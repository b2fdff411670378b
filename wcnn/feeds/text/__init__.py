"""CSV and JSON lines from standard input."""
