"""Training data as a source of row batches, from memory, disk or a cluster. Private."""
