"""The quantizer layers, which fake-quantize in float32 with the export's own arithmetic."""
