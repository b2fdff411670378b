"""Anomaly detectors, fitted to normal operation alone. Scoring needs only NumPy; fitting may import more."""
