"""From a Keras 3 model to a float ONNX graph, by running its own `call` on stand-in tensors."""
