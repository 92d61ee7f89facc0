"""Stage 3: late fusion, action priors, metrics and submissions."""
