"""The parts of quantization-aware training that belong to no framework."""
