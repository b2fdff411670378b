# The default model on the simulated Tennessee Eastman plant in mode 1, which most papers use.
# xmv_5 is also constant in this mode, which leaves 50 tags.
base: te
data:
  simulate: te-mode1
