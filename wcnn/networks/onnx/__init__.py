"""Conversion of the cascade (the two-stage classifier) to an ONNX graph, and its export."""
