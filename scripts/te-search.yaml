# A search over the second stage on simulated TE runs, where most of the remaining errors are.
#   wcnn search scripts/te-search.yaml --out winner.yaml
base: te
name: te-secondary
search:
  stage: secondary
  trials: 14
  space:
    model.secondary.layers:
      - Mix(12)-Conv(24)-Conv(24)-FC(64)
      - Mix(8)-Conv(24)-Conv(24)-FC(64)
      - Mix(8)-Conv(32)-FC(64)
      - Mix(20)-Conv(32)-Conv(32)-FC(96)
    model.secondary.kernel: [[2, 1], [3, 1], [4, 1]]
    model.secondary.wavelet.name: [haar, db2, db3]
    model.secondary.wavelet.level: {low: 2, high: 3}
    model.secondary.dropout: {low: 0.0, high: 0.4}
    model.secondary.learning_rate: {low: 0.003, high: 0.03, log: true}
    model.secondary.weight_decay: {low: 0.01, high: 0.5, log: true}
