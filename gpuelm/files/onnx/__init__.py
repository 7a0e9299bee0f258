"""Export to ONNX. Private."""

from gpuelm.files.onnx.model import export
