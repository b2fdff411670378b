"""Fitting a model's thresholds by replaying held-out recordings through the pipeline."""

from wcnn.calibration.calibrator import (
    calibrate_model,
    compute_false_alarm_budget,
    create_uncalibrated_parameters,
)
from wcnn.calibration.held_out_predictions import Fold

__all__ = ["Fold", "calibrate_model", "compute_false_alarm_budget", "create_uncalibrated_parameters"]
