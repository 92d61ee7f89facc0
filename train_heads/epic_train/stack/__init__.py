"""The stack: ridge classifiers on frozen encoders, combined using their out-of-fold scores."""
