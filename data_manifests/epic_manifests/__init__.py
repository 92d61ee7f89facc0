"""Dataset manifests, annotation tables, splits and class lists."""
