"""Adaptive solutions of differential equations, and their derivatives."""
