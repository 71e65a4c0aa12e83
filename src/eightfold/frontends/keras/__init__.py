"""The Keras front end. Only the modules inside import Keras."""
