"""The one graph that every stage works on: loading it, simplifying it, and writing Q/DQ into it."""
