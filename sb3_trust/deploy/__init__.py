"""The policy that acts, its episodes, its certificate and its ONNX file."""
