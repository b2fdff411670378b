"""Export of the cascade (the two-stage classifier) as a self-contained ONNX file."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from wcnn import filesystem
from wcnn.data.recording import format_names
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.onnx_classifier import INPUTS, PROBABILITIES, STARTS, OnnxClassifier
from wcnn.networks.cascade import compute_stage_inputs
from wcnn.networks.onnx.conversion import to_onnx
from wcnn.networks.whitening_layer import Front

INPUT_NAME = "windows"
MAX_INPUT_ERROR = 0.1  # standard deviations of a tag
_STAGE_PREFIX = "stages/"  # Prevents name collisions between the stored graph and the added nodes.


class _Preprocessor(nn.Module):
    """Converts raw windows to the stored graph's inputs: preprocessed rows, and each window's start index."""

    def __init__(self, model: ModelComponents) -> None:
        super().__init__()
        self.front = Front.from_whitening(model.whitening)
        self.settings = model.config.model

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = compute_stage_inputs(self.front, self.settings, windows)
        window_count, length, _ = inputs.shape
        return inputs.flatten(0, 1), torch.arange(window_count) * length


def _load_stage_graph(classifier: OnnxClassifier) -> onnx.ModelProto:
    """Return the stored graph, with its external tensors inlined and its names prefixed."""
    proto = onnx.load_model_from_string(classifier.graph)
    for tensor in proto.graph.initializer:
        if tensor.name in classifier.external_names:
            tensor.CopyFrom(numpy_helper.from_array(classifier.tensors[tensor.name], tensor.name))
    return compose.add_prefix(proto, _STAGE_PREFIX, inplace=True)


def _build_standalone_graph(model: ModelComponents, classifier: OnnxClassifier) -> onnx.ModelProto:
    """Return one graph that chains the preprocessing, the stored graph and the probability calibration."""
    shape = (model.window, len(model.tags))
    example = {INPUT_NAME: torch.zeros(2, *shape)}
    stage_input_names = [_STAGE_PREFIX + INPUTS, _STAGE_PREFIX + STARTS]
    preprocessor = onnx_ir.to_proto(to_onnx(_Preprocessor(model), example, stage_input_names)).graph
    proto = _load_stage_graph(classifier)
    calibration_nodes = [
        helper.make_node("MatMul", [_STAGE_PREFIX + PROBABILITIES, "adjustment"], ["adjusted"]),
        helper.make_node("LpNormalization", ["adjusted"], [PROBABILITIES], p=1),
    ]
    adjustment = numpy_helper.from_array(model.calibration.adjustment.astype(np.float32), "adjustment")
    graph = helper.make_graph(
        [*preprocessor.node, *proto.graph.node, *calibration_nodes],
        "wcnn",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", *shape])],
        [helper.make_tensor_value_info(PROBABILITIES, TensorProto.FLOAT, ["batch", len(model.classes)])],
        [*preprocessor.initializer, *proto.graph.initializer, adjustment],
    )
    proto.graph.CopyFrom(graph)
    return proto


def _check_float32_input(model: ModelComponents) -> None:
    """Reject a model that has a tag which the float32 input would round by over `MAX_INPUT_ERROR`."""
    rounding_errors = np.spacing(np.abs(model.whitening.mean).astype(np.float32)) / 2
    is_too_coarse = rounding_errors > MAX_INPUT_ERROR * model.whitening.scale
    if model.input_dtype != "float32" and is_too_coarse.any():
        coarse_tags = np.array(model.tags)[is_too_coarse]
        raise WcnnError(
            f"The ONNX input is float32, which rounds {format_names(coarse_tags)} by over "
            f"{MAX_INPUT_ERROR:g} standard deviations. Subtract a constant from each such tag, or list it in "
            "data.ignore, and train again."
        )


def export(model: ModelComponents, file: str | Path) -> Path:
    """Write the graph that the monitor runs, for other programs.

    Its input is `windows` (batch x rows x tags, float32, plant units), and its output `probabilities`
    (batch x classes).

    Args:
        model: A model that was trained on faults.
        file: The ONNX file to write.

    Returns:
        The file's path.

    Raises:
        WcnnError: The model has no CNN, or float32 cannot resolve one of its tags.
    """
    filesystem.check_outputs([file])
    if model.classifier is None:
        raise WcnnError("This model has no CNN, and so no class probabilities. Export one trained on faults.")
    _check_float32_input(model)
    proto = _build_standalone_graph(model, model.classifier)
    metadata = {
        "tags": model.tags,
        "classes": model.classes,
        "period_seconds": model.period,
        "units": model.units,
    }
    for name, value in metadata.items():
        proto.metadata_props.add(key=name, value=json.dumps(value))
    path = Path(file).expanduser()
    filesystem.write_atomically(path, proto.SerializeToString())
    return path
