"""Training and scoring on a device."""
