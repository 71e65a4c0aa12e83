"""Decides where to quantize: a pure function of graph, config and target."""
