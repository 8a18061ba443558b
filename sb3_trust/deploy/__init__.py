"""The policy that acts, its episodes, its certificate and its ONNX file."""

from sb3_trust.deploy.certificate import Certificate
from sb3_trust.deploy.certification import certify
from sb3_trust.deploy.export import export_onnx

__all__ = ["Certificate", "certify", "export_onnx"]
