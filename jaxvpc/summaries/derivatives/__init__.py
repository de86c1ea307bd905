"""Derivatives of the expectation of a summary, also where the summary or the model jumps."""
