"""Array helpers, ranks, quantiles and random bits. Nothing here knows of pharmacokinetics."""
