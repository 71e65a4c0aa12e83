"""Closes the loop: runs what was written, and mends what that shows."""
