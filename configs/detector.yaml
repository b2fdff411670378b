# The default detector alone, from normal data: wcnn train detector --data normal/
model:
  cnn: false
split:
  # The detector calibrates its thresholds out of fold, so it trains on every row.
  test: 0
