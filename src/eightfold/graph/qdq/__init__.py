"""The Q/DQ format: `emit` writes it, `reader` and `pairs` read it, `canonical` normalizes it."""
