# The WCNN paper's R-22 networks, layer for layer, on the simulated reactor.
base: r22
model:
  whiten: false
  hard: [case1, case2, case3]
  routing: paper
  preliminary: &paper
    layers: Conv(64)-Pool-Conv(128)-Pool-FC(1024)
    kernel: [1, 2]
    pool: [2, 1]
    dropout: 0.5
    wavelet: null
    # The paper names Adam and gives none of the values below.
    learning_rate: 0.0003
    weight_decay: 0
    schedule: constant
    batch_size: 64
    steps: 100
    epochs: 200
    cpu_epochs: 8
    patience: 20
    validation_windows: 600
    normal_weight: 1
    onset_share: 0
    blend: 0
  secondary:
    <<: *paper
    layers: Conv(32)-Conv(64)-Pool-Conv(128)-Conv(128)-Pool-FC(1024)
    wavelet: {name: db3, level: 1, bands: approximation, coefficients: false}
monitor:
  detector: comparator
  evidence: false
  unknown: false
# The six candidates of the paper's Table 2: wcnn search r22-paper
search:
  stage: secondary
  sampler: grid
  space:
    model.secondary.layers:
      - Conv(64)-Pool-FC(1024)
      - Conv(32)-Conv(64)-Pool-FC(1024)
      - Conv(32)-Conv(64)-Conv(128)-Pool-FC(1024)
      - Conv(64)-Pool-Conv(128)-Pool-FC(1024)
      - Conv(32)-Conv(64)-Pool-Conv(128)-Conv(128)-Pool-FC(1024)
      - Conv(32)-Conv(64)-Conv(128)-Pool-Conv(128)-Conv(128)-Pool-FC(1024)
