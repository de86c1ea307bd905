"""Individual estimates, and the record-by-record review of PRED and IPRED."""
