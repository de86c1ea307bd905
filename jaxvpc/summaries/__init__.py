"""Statistics of one data set, and the tests that rank them. Arrays in, arrays out."""
