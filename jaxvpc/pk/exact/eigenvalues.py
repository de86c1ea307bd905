"""The disposition rate constants of a mammillary model, each to full relative accuracy."""

import jax.numpy as jnp

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.structure import Batched


def disposition_rates(
    elimination: Batched, outward: tuple[Batched, ...], inward: tuple[Batched, ...]
) -> tuple[tuple[Batched, ...], tuple[Batched, ...]]:
    """The rates λ (the textbooks' α, β and γ), which are the eigenvalues of the rate matrix with their sign changed.

    Args:
        elimination: k10.
        outward: k12 and k13, for the peripheral compartments that there are.
        inward: k21 and k31, which must be positive.

    Returns:
        The rates, fastest first; and for each but the first, 1/∏(λⱼ − λ) over the others.
    """
    if not outward:
        return (elimination,), ()
    if len(outward) == 1:
        (k12,), (k21,) = outward, inward
        gap = jnp.sqrt((elimination + k12 - k21) ** 2 + 4 * k12 * k21)
        fast = (elimination + k12 + k21 + gap) / 2
        # The slow rate comes from the product of the roots, since their difference would cancel.
        return (fast, elimination * k21 / fast), (1 / gap,)

    # In units of the trace, no product of rates overflows.
    total = elimination + sum(outward) + sum(inward)
    k10, k12, k13, k21, k31 = (rate / total for rate in (elimination, *outward, *inward))
    fast = _largest_eigenvalue(k10 + k12 + k13, k21, k31, k12 * k21, k13 * k31)
    # Holding two rates this far apart costs the square of it, and saves rounding error divided by it.
    apart = epsilon() ** (1 / 3)
    # Deflating from the constant term keeps the small roots accurate beside a large one. This leaves a quadratic,
    # whose two roots have this product and this sum.
    product = k10 * k21 * k31 / fast
    both = (k10 * (k21 + k31) + k21 * k31 + k12 * k31 + k13 * k21 - product) / fast
    gap = both * jnp.sqrt(_at_least(1 - 4 * (product / both) / both, apart**2))
    middle = (both + gap) / 2
    slow = product / middle
    upper = _at_least(fast - middle, apart / 4)
    rates = tuple(rate * total for rate in (middle + upper, middle, slow))
    gaps = rates[0] - rates[1], rates[0] - rates[2], rates[1] - rates[2]
    per_upper_gap, per_whole_gap, per_lower_gap = (1 / gap for gap in gaps)
    return rates, (-per_upper_gap * per_lower_gap, per_whole_gap * per_lower_gap)


def _at_least(x: Batched, floor: float) -> Batched:
    """The maximum. At a tie this has the derivative of x, where ``jnp.maximum`` has half of it."""
    return jnp.where(x < floor, floor, x)


def _largest_eigenvalue(a: Batched, b: Batched, c: Batched, ab: Batched, ac: Batched) -> Batched:
    """The largest eigenvalue of a symmetric matrix with the diagonal a, b, c, which sums to 1.

    ``ab`` and ``ac`` are the squares of the entries that couple the first row to the others, which are not coupled.
    """
    a, b, c = a - 1 / 3, b - 1 / 3, c - 1 / 3
    spread = jnp.sqrt((a * a + b * b + c * c + 2 * (ab + ac)) / 6)
    cosine = (a * b * c - ab * c - ac * b) / (2 * spread**3)
    # The root is 1/3 + spread·(1 + y) with y²(y + 3) = 2 + 2·cosine. Newton's method on the square root
    # of that equation is well conditioned throughout, and unlike arccos it has a finite gradient at 1.
    target = jnp.sqrt(_at_least(2 + 2 * cosine, epsilon()))
    y = target * (0.5757 - 0.0384 * target)  # Near enough over the whole range, 0 to 2, for three steps.
    for _ in range(3):
        root = jnp.sqrt(y + 3)
        y -= 2 * root * (y * root - target) / (3 * y + 6)
    return 1 / 3 + spread * (1 + y)
