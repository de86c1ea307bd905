"""The visual predictive check."""
