"""What a fit asks of a GPU, counted on CuPy's stand-in. Nothing here is a GPU's time."""
