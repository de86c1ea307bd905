"""Read a NONMEM run: its control stream, data and results."""
