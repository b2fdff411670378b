"""Runs the ONNX graph of the cascade (the two-stage classifier) with ONNX Runtime."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from wcnn.parallel import get_core_count
from wcnn.serialization import stored

# ORT_DISABLE_TELEMETRY has no effect if the caller imported onnxruntime before wcnn.
onnxruntime.disable_telemetry_events()

INPUTS = "inputs"
STARTS = "starts"
PROBABILITIES = "probabilities"
EMBEDDINGS = "embeddings"
_LARGE_PARAMETER_COUNT = 10**6


@dataclass(frozen=True)
class OnnxClassifier:
    """The cascade as an ONNX graph, from input rows and window start indices to class probabilities.

    Windows overlap, so the graph applies its row-wise layers once to each row and then gathers the windows.

    Attributes:
        graph: The serialized ONNX model.
        tensors: The networks' tensors, under torch's names.
        external_names: The names of the large tensors, which the graph references as external initializers.
        parameter_count: The number of trained parameters.
    """

    graph: bytes
    tensors: Mapping[str, np.ndarray]
    external_names: list[str] = stored("tensors-in-graph")
    parameter_count: int = stored("weight-count")

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        """The inference session, created on first use."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only
        # A small network's operations finish before a second thread wakes up.
        is_large = self.parameter_count > _LARGE_PARAMETER_COUNT
        # With its default of 0, ONNX Runtime pins a thread to each core and ignores the CPU affinity.
        options.intra_op_num_threads = get_core_count() if is_large else 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        values = [OrtValue.ortvalue_from_numpy(self.tensors[name]) for name in self.external_names]
        if values:
            options.add_external_initializers(self.external_names, values)
        return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])

    @property
    def is_fork_safe(self) -> bool:
        """Whether a forked process can use this classifier: it has no thread pool and no GPU."""
        return type(self) is OnnxClassifier and self.parameter_count <= _LARGE_PARAMETER_COUNT

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without `session`, which each copy creates for itself."""
        return {name: value for name, value in vars(self).items() if name != "session"}

    @property
    def has_embeddings(self) -> bool:
        """Whether the graph has the output `EMBEDDINGS`, which those of earlier versions lack."""
        return any(output.name == EMBEDDINGS for output in self.session.get_outputs())

    def predict_probabilities(self, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return windows x classes before calibration, given contiguous float32 rows and int64 `starts`."""
        return self._run_graph(PROBABILITIES, inputs, starts)

    def compute_embeddings(self, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return windows x features: the input of the preliminary network's output layer."""
        return self._run_graph(EMBEDDINGS, inputs, starts)

    def _run_graph(self, output_name: str, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        # The batch size bounds the memory of the activations.
        batch_size = 16 if self.parameter_count > _LARGE_PARAMETER_COUNT else 64
        if len(starts) <= batch_size:
            return self.session.run([output_name], {INPUTS: inputs, STARTS: starts})[0]
        outputs = []
        tail_rows = len(inputs) - starts.max()  # They cover a window.
        for batch in np.array_split(starts, math.ceil(len(starts) / batch_size)):
            first = batch.min()  # The row-wise layers get only the rows of these windows.
            outputs.append(
                self._run_graph(output_name, inputs[first : batch.max() + tail_rows], batch - first)
            )
        return np.concatenate(outputs)
