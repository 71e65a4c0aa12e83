"""The quantization debugger, with TFLite's interface, and its verdict, CSV and HTML report."""
