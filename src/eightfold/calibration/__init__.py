"""Runs the float model on real data, and fills in the plan's scales."""
