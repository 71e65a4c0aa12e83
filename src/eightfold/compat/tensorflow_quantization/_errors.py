"""The error that scripts for NVIDIA's toolkit expect."""

from eightfold.errors import ConfigError


class UsageError(ConfigError, AssertionError):
    """What NVIDIA's toolkit asserts. Unlike an `assert`, it is raised under `python -O` too."""
