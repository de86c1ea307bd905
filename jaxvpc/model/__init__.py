"""The population model: effects, residual error and prediction, in pure JAX."""
