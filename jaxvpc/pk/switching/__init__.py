"""Follow the jumps of an ODE's right-hand side, such as a ``where`` on the time or on a state.

A stepper is accurate only on a smooth function, so each jump's outcome is *held* while steps are taken. ``switches``
builds that smooth function, with ``interpreter`` and ``holding``. ``locating`` ends a step where an outcome should
change, ``excursions`` notices one that changed and changed back, and ``crossing`` changes it.
"""
