"""Backends: each writes and runs the files of one runtime."""
