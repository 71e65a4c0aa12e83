"""What the user wishes, as plain data: global settings, and rules for single layers."""
