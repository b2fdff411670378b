"""Parsing and resampling of live samples, with the results that a file of them would give."""
