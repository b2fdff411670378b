"""Conversion of a torch cascade (the two-stage classifier) to the ONNX graph that a model stores."""

import io
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from wcnn.errors import WcnnError
from wcnn.monitoring.inference.onnx_classifier import (
    EMBEDDINGS,
    INPUTS,
    PROBABILITIES,
    STARTS,
    OnnxClassifier,
)
from wcnn.networks.base import ALL_ROWS, compute_window_outputs
from wcnn.networks.cascade import Cascade, compute_stage_inputs
from wcnn.networks.pooled_cnn import PooledCNN

OPSET = 20
MIN_SHARED_BYTES = 2**20  # A larger tensor is stored once, and the graph refers to it.
TOLERANCE = 1e-3  # in probability
# Routing and SVM votes are discontinuous, so rounding can flip a window at a decision boundary.
MIN_AGREEING_FRACTION = 0.95
_CHECK_BATCH_SIZE = 16


class _WindowedCascade(nn.Module):
    """Runs the cascade on the windows of the rows `inputs` that begin at the indices `starts`."""

    def __init__(self, cascade: Cascade) -> None:
        super().__init__()
        self.cascade = cascade

    def forward(self, inputs: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        def to_windows(rows: Tensor, offsets: slice = ALL_ROWS) -> Tensor:
            indices = starts.unsqueeze(1) + torch.tensor(range(self.cascade.shape[0])[offsets])
            return functional.embedding(indices, rows)

        logits, embeddings = compute_window_outputs(self.cascade.preliminary, inputs, to_windows)
        return self.cascade.route_logits(logits, inputs, to_windows), embeddings


def to_onnx(module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str]) -> onnx_ir.Model:
    """Export `module` in evaluation mode. `inputs` are examples by name, whose first dimension is dynamic."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes=[{0: torch.export.Dim.DYNAMIC} for _ in inputs],
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise WcnnError(
                f"The network cannot be stored as an ONNX graph: {cause} Write it so that its control flow "
                "depends on neither the values nor the batch size."
            ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They contain stack traces, with the paths of this installation.
    return program.model


def _trace_to_onnx(
    module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str]
) -> onnx_ir.Model:
    """Return `to_onnx`'s result by TorchScript tracing, which is much faster but ignores control flow."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: {0: f"{name}_count"} for name in [*inputs, *output_names]},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx_ir.from_proto(onnx.load_model_from_string(file.getvalue()))


def _replace_large_initializers(model: onnx_ir.Model, tensors: Mapping[str, np.ndarray]) -> list[str]:
    """Replace the graph's copies of large tensors by references, and return their names."""
    external_names = []
    for value in list(model.graph.initializers.values()):
        name = str(value.name).removeprefix("cascade.")
        tensor = value.const_value
        if tensor is None or tensor.nbytes < MIN_SHARED_BYTES:
            continue
        if np.array_equal(tensor.numpy(), tensors.get(name, [])):
            value.name = name
            value.const_value = onnx_ir.ExternalTensor(
                "tensors", 0, tensor.nbytes, tensor.dtype, shape=onnx_ir.Shape(tensors[name].shape), name=name
            )
            external_names.append(name)
    return external_names


def _check_export(classifier: OnnxClassifier, cascade: Cascade, windows: Tensor) -> None:
    """Raise `WcnnError` unless `classifier` matches `cascade` on `MIN_AGREEING_FRACTION` of `windows`."""
    with torch.inference_mode():
        expected = torch.cat([cascade(batch) for batch in windows.split(_CHECK_BATCH_SIZE)]).numpy()
        inputs = compute_stage_inputs(cascade.front, cascade.settings, windows).numpy()
    window_count, length, columns = inputs.shape
    rows = inputs.reshape(-1, columns)
    starts = np.arange(window_count) * length
    # The first window runs alone, to also check a batch size of 1.
    single_output = classifier.predict_probabilities(rows[:length], starts[:1])
    actual = np.concatenate([single_output, classifier.predict_probabilities(rows, starts[1:])])
    is_close = np.isclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=True).all(axis=1)
    if is_close.mean() < MIN_AGREEING_FRACTION:
        raise WcnnError(
            f"The ONNX graph and the network disagree on {(~is_close).sum()} of {window_count} windows. "
            "Make the network's output depend only on its window: no randomness, state or other windows."
        )


def to_classifier(cascade: Cascade, windows: np.ndarray) -> OnnxClassifier:
    """Return the ONNX export of `cascade`, which is left on the CPU and in evaluation mode.

    The two must agree on `windows`, batch x rows x tags in plant units. The export copies the parameters.
    """
    cascade.cpu().eval()
    # The default network has no control flow. If torch's deprecated tracer fails, `to_onnx` still works.
    if all(
        type(stage) is PooledCNN for stage in (cascade.preliminary, cascade.secondary) if stage is not None
    ):
        with suppress(Exception):
            return _export_classifier(cascade, windows, _trace_to_onnx)
    return _export_classifier(cascade, windows, to_onnx)


def _export_classifier(
    cascade: Cascade, windows: np.ndarray, export: Callable[..., onnx_ir.Model]
) -> OnnxClassifier:
    tensors = {name: tensor.numpy().copy() for name, tensor in cascade.state_dict().items()}
    length, columns = cascade.shape
    # The example sizes are arbitrary, but `torch.export` would specialize on a size of 1.
    example = {INPUTS: torch.zeros(length + 4, columns), STARTS: torch.arange(3)}
    model = export(_WindowedCascade(cascade), example, [PROBABILITIES, EMBEDDINGS])
    external_names = _replace_large_initializers(model, tensors)
    graph = onnx_ir.to_proto(model).SerializeToString()
    parameter_count = sum(parameter.numel() for parameter in cascade.parameters())
    classifier = OnnxClassifier(graph, tensors, external_names, parameter_count)
    _check_export(classifier, cascade, torch.from_numpy(windows.astype(float)))
    return classifier
