"""The jumps in a right-hand side: finding them, stopping at them, and crossing them."""
