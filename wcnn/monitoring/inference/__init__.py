"""The pipeline from rows to readings, which batch prediction, streams and evaluation share."""
