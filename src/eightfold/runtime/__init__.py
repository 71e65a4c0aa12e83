"""Runs models, and measures what really happens when they run."""
