"""Accuracy and speed methods: passes over a float graph and its plan, before the emitter."""
