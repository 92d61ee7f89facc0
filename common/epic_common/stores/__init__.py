"""Stored artifacts: their formats, their inputs, and which of them a run requires."""
