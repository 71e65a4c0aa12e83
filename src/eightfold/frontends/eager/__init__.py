"""What PyTorch and Paddle share: tracing a module, and training it with quantizers."""
