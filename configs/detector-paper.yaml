# The multi-scale paper's detector alone, from normal data: wcnn train detector-paper --data normal/
base: detector
monitor:
  detector: comparator
split:
  # The threshold's accuracy depends on the held-out normal data. On the classic TE files that is d00_te.
  validation: 0.3
  validation_files: ["*d00_te.dat"]
data:
  # Of TE's tags, the paper leaves out the 19 analyzers.
  ignore: [
    xmeas_23, xmeas_24, xmeas_25, xmeas_26, xmeas_27, xmeas_28, xmeas_29, xmeas_30, xmeas_31, xmeas_32,
    xmeas_33, xmeas_34, xmeas_35, xmeas_36, xmeas_37, xmeas_38, xmeas_39, xmeas_40, xmeas_41,
  ]
