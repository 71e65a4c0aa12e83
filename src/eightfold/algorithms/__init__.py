"""The passes that fill in a plan's qparams, win back accuracy, or save time on any runtime."""
