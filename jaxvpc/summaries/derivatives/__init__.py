"""Derivatives of a summary's expectation, which plain differentiation of a simulation often gets wrong.

``form`` says what a check provides, and ``default_form`` provides it for any check. ``means`` averages a form over the
replicates. Where ``roughness`` finds a jump, in the model (``jumps``) or the summary, ``differences`` takes over.
"""
