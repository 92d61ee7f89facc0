"""Stage 2: the 3D CNN and the Gated Feature Aggregator, trained end to end."""
