"""Code common to all stages: configuration, video decoding, sampling and stored formats."""
