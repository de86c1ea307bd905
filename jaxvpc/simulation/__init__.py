"""Targets, replicates, and the host driver that runs them tile by tile."""
