"""A study: its records, events and censoring."""
