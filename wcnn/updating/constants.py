"""The tuned constants of `wcnn.update`. Distances are in a tag's training standard deviations."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UpdateConstants:
    """No model stores these, since they do not affect monitoring. A state is a period at one level."""

    # Selecting rows.
    margin_rows: int = 50  # Rows before an alarm or a fault that may belong to it. Twice as many follow it.
    level_rows: int = 100  # The length of the medians that give a tag's level.
    min_state_rows: int = 300  # Normal rows of an operating state. A shorter alarm may be a transient.
    held_out_fraction: float = 0.3  # The newest fraction of the normal rows, used to compare the models.
    max_remaining_shift: float = 0.4  # After a transient, this fraction of its largest shift may remain.
    recurrent_fraction: float = 1 / 3  # Transients in this fraction of the normal rows belong to the state.
    min_episode_count: int = 3  # A fault with this many episodes has its newest held out from retraining.

    # Updating the detector.
    max_flagged_fraction: float = 0.01  # A model fits rows of which it flags no larger fraction,
    max_flagged_rows: int = 25  # or no more than this many.
    threshold_margin: float = 1.2  # A raised threshold is this multiple of the peak that it must accept.
    max_transient_ratio: float = 4.0  # The cap on a transient's peak over a threshold, unless few tags jump.
    max_widening: float = 1.75  # On a stationary plant, a threshold that must grow by more causes a new fit.
    step_tolerance: float = 1.5  # The sampling error of the difference between two levels.
    min_gain: float = 1.25  # A smaller change of a transmitter's span is treated as an offset.
    gain_tolerance: float = 1.5  # The factor by which the gains of a tag's level and of its noise may differ.

    # Regression checks.
    min_named_fraction: float = 0.25  # A model names a fault if this fraction of its rows gets that label.
    min_kept_fraction: float = 0.5  # Of a trained fault's named rows and score, which the new model keeps.
    min_detected_fraction: float = 0.9  # Of the episodes that the old model detects, which the new one must.
    # A tag's smallest step is reported if it grew by more. Steps are tried in factors of sqrt(2). The square
    # of this growth rejects the update if the step also exceeds `INSENSITIVE_STDS`.
    max_step_growth: float = 2.1
    max_median_growth: float = 2.5  # A larger growth on most tags rejects the update.


UPDATE = UpdateConstants()
