# The default model on your own data: wcnn train --data history/
# Every setting is at its default. docs/training.md lists them.
search:
  space:
    model.preliminary.layers:
      - Mix(64)-Conv(48)-Conv(48)-FC(192)
      - Mix(32)-Conv(32)-FC(128)
      - Mix(96)-Conv(64)-Conv(64)-FC(256)
    model.preliminary.kernel: [[3, 1], [2, 1], [5, 1]]
    model.preliminary.dropout: {low: 0.0, high: 0.5}
    model.preliminary.learning_rate: {low: 0.002, high: 0.02, log: true}
    model.preliminary.weight_decay: {low: 0.01, high: 0.5, log: true}
    model.secondary.layers:
      - Mix(12)-Conv(24)-Conv(24)-FC(64)
      - Mix(8)-Conv(24)-FC(64)
      - Mix(24)-Conv(32)-Conv(32)-FC(96)
    model.secondary.wavelet.name: [db2, haar, db3]
    model.secondary.wavelet.level: {low: 2, high: 3}
