"""One file per check, with its result."""
