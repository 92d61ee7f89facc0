"""The network: a backbone that outputs tokens, a fusion that adds objects, and linear heads."""
