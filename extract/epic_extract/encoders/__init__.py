"""Optimised inference with frozen video and image encoders."""
