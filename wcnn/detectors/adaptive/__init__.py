"""The default detector: control charts on each tag's residuals, about baselines that follow drift.

`detector` scores rows through `statistics`, which is updated in each row, and `baseline_tracking` and `holt`,
which are updated once in a block. `estimator` fits its `parameters`. docs/detector.md describes the method.
A tag is a sensor channel, and the watched tags are those that can raise an alarm.
"""
