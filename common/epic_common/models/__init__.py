"""Model code common to extraction and training: references, weights, encoders and clip input."""
