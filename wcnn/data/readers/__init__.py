"""Readers of file formats, table layouts and event lists."""
