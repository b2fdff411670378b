"""Resampling, validation and deduplication of recordings."""
