"""Likelihoods and individual estimates, in pure JAX."""
