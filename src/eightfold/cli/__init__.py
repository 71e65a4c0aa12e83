"""The `eightfold` command. Its modules import the library late, so that `--help` is instant."""

from eightfold.cli.app import main

__all__ = ["main"]
