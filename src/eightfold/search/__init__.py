"""Searches over configs: one loop, with repair and `tune` as its presets."""
