"""Other toolkits' interfaces, as translations to `QuantConfig` and the public functions."""
