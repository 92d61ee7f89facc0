"""Process-level utilities: commands, ranks, locks, devices, workers and signals."""
