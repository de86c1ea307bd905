"""Solve a user's ODE step by step, for many individuals side by side. Each is a *lane*, with steps of its own.

From the outside in: ``nonlinear`` is what the dosing walk calls, ``sensitivities`` adds derivatives to a solve,
``adaptive`` takes the lanes through an interval in rounds, ``one_round`` accepts or rejects steps, ``steppers`` tries
one, and ``field`` evaluates the right-hand side. ``steady`` and ``endless`` find steady states.
"""
