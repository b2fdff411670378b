# The default model on the simulated fluorination reactor.
base: plant
data:
  simulate: r22
split:
  validation_files: ["*_04.parquet", "*_08.parquet"]
  test_files: ["*_02.parquet", "*_07.parquet"]
