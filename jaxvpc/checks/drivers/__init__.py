"""What can be done with any check: run it, rank it, differentiate it, and measure its power."""
