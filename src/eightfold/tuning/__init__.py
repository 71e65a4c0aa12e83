"""Finds the fastest quantized model that meets an accuracy budget."""
