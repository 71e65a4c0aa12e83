"""Measures a quantized model against its float model: as a whole, and layer by layer."""
