"""The Q/DQ format: `emit` writes it, `reader` and `pairs` read it, and `canonical` evens it out."""
