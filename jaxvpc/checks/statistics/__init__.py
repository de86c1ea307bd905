"""The statistics: checks of a few numbers, each of chosen records or of each subject's profile."""
