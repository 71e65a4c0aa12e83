"""Writes lowered models as one SavedModel, with int8 weights and fake-quant on activations."""
