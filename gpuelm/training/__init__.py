"""Fitting: the sequence, choices by out-of-sample error, growth and streams. Private."""
