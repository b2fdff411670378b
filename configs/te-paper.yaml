# The WCNN paper's Tennessee Eastman networks, layer for layer: 84 million parameters each.
base: r22-paper
data:
  simulate: te
  constant: drop
split:
  test_files: ["*_02.parquet", "*_07.parquet", "*_te.dat"]
model:
  hard: [idv3, idv9, idv15, idv16]
  preliminary: &paper
    layers: Conv(32)-Conv(64)-Pool-Conv(128)-Conv(128)-Pool-FC(1024)
    padding: [valid, valid, same, same]
    epochs: 1000
    patience: 50
  secondary:
    <<: *paper
    wavelet: {name: db5}
