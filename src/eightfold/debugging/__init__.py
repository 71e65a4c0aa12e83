"""The debugger: TFLite's interface to `analysis`, and its verdict, CSV and report."""
