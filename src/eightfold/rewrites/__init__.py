"""Rewrites: changes to a float graph, as data that can be stored and replayed.

Importing this package registers every rewrite under the name that files hold.
"""

from eightfold.rewrites import (  # noqa: F401
    activations,
    affines,
    attention,
    constants,
    groups,
    images,
    smoothing,
    tokens,
    transformers,
    windows,
)
