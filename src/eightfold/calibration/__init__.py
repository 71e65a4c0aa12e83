"""Runs the float model on real data, and gathers what the passes need to know of its tensors."""
