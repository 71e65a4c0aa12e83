"""The user's quantization config as plain data: global settings, and rules for single layers."""
