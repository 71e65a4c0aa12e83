"""Quantization-aware training: quantizers on the taps of a copy of the user's own model."""
