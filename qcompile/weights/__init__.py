"""Packed weights: one copy for all graphs, replaced when the float weight changes, freed with the model."""
