"""Other toolkits' APIs, implemented on top of `QuantConfig` and Eightfold's public functions."""
