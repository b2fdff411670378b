"""Checks of training data: tag types, outliers, stops and shared noise."""
