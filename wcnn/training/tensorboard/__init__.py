"""TensorBoard logging: scalars, figures and hyperparameters."""
