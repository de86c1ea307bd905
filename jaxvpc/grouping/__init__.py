"""Selections, strata and bins of observations."""
