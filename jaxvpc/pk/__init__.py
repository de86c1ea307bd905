"""Structural models and the dosing walk, in pure JAX."""
