"""The host's part of a run: tiles, threads, devices and checkpoints."""
