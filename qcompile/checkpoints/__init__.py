"""Models without float weights: releasing those, and saving and loading what is left."""
