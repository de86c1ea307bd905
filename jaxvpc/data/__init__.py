"""Reading, validation, event expansion, binning and packing, on the host."""
