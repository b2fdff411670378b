"""Conversion of a feed's samples and single values to timed rows."""
