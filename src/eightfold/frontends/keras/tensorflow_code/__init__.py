"""Traces code that calls `tf.*` itself. Importing this package imports TensorFlow."""
