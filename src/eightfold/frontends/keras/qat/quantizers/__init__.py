"""The quantizer layers. They fake-quantize in float32, with the writer's own arithmetic."""
