"""The Keras front end. Its submodules import Keras; importing the package does not."""
