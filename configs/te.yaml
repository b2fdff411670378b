# The default model on the simulated Tennessee Eastman plant in mode 3.
base: plant
data:
  simulate: te
  constant: drop  # xmv_9 and xmv_12 are constant in mode 3, which leaves the paper's 51 tags
split:
  # The test runs' set points lie between those of the training runs. *_te.dat are the classic test files.
  validation_files: ["*_04.parquet", "*_08.parquet"]
  test_files: ["*_02.parquet", "*_07.parquet", "*_te.dat"]
