"""Loading of training batches from the stores."""
