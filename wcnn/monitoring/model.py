"""The public interface of a trained model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import pandas as pd

from wcnn.data.preprocessing.shutdown_rule import StopRule
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.batch_prediction import (
    apply_to_data,
    compute_embeddings,
    compute_probabilities,
    predict_recording,
)
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.monitoring.persistence import model_directory

_MUTABLE_KEYS = ("data.", "monitor.on_delay", "monitor.off_delay", "monitor.score_threshold")


class Model(ModelComponents):
    """An immutable trained model, from `wcnn.train` or `wcnn.load`.

    Attributes:
        tags: The names of the input columns.
        classes: The class labels; the first is `normal`.
        summary: The results of training, as a `wcnn.summary.Summary`.
    """

    def __repr__(self) -> str:
        return f"Model({self.config.name!r}, {len(self.tags)} tags, classes={self.classes})"

    @property
    def weights(self) -> int:
        """The number of trained parameters in both stages."""
        return self.classifier.parameter_count if self.classifier else 0

    def with_settings(self, settings: Mapping[str, Any] | None) -> Self:
        """Return a copy of the model with different settings.

        Args:
            settings: Values by dotted key: `data.*`, the alarm delays and `monitor.score_threshold`.
        """
        if not settings:
            return self
        for key in settings:
            if not key.startswith(_MUTABLE_KEYS):
                raise WcnnError(
                    f"{key} cannot change after training. Set only data.*, the alarm delays and "
                    "monitor.score_threshold."
                )
        config = self.config.updated(settings)
        StopRule(config.data.stopped, self.tags)  # Raises if the rule names an unknown tag.
        return replace(self, config=config)

    def predict(self, data: pd.DataFrame | str | Path) -> pd.DataFrame:
        """Return the readings of a monitor that starts at the first row.

        Args:
            data: A frame or a file, with a column for each of the model's tags.

        Returns:
            A reading for each row of a frame, with the frame's index, or for each sample of a file.

        Example:
            >>> readings = model.predict(pd.read_csv("today.csv"))
            >>> readings[readings["alarm"]]
        """
        return apply_to_data(predict_recording, self, data)

    def predict_proba(self, frame: pd.DataFrame | str | Path) -> pd.DataFrame:
        """Return the networks' calibrated probability of each class, for the window that ends at each row.

        Args:
            frame: A frame or a file, with a column for each of the model's tags.

        Returns:
            The rows and the index of `predict`, with a column for each class. A row's largest value is in the
            column of its `window_label`. Rows without a `window_label` are NaN.

        Raises:
            WcnnError: The model has no networks.
        """
        self._require_classifier("class probabilities")
        return apply_to_data(compute_probabilities, self, frame)

    def compute_embeddings(self, frame: pd.DataFrame | str | Path) -> pd.DataFrame:
        """Return the input of the preliminary network's output layer, for the window that ends at each row.

        Args:
            frame: A frame or a file, with a column for each of the model's tags.

        Returns:
            The rows and the index of `predict`, with a numbered float32 column for each feature. Rows without
            a `window_label` are NaN.

        Raises:
            WcnnError: The model has no networks, or it is from version 0.2 and torch is not installed.
        """
        classifier = self._require_classifier("embeddings")
        if not classifier.has_embeddings:
            try:
                devices = import_module("wcnn.networks.devices")
            except ImportError as error:
                raise WcnnError(
                    "This model was saved by an earlier version, so its embeddings need torch. Use the full "
                    "install, or train the model again."
                ) from error
            classifier = devices.load_torch_classifier(self)
        return apply_to_data(partial(compute_embeddings, classifier=classifier), self, frame)

    def _require_classifier(self, output_name: str) -> OnnxClassifier:
        if self.classifier is None:
            raise WcnnError(
                f"This model has only a detector, and so no {output_name}. Use the `score` column of "
                "`predict`, or train on data with labeled faults."
            )
        return self.classifier

    def explain(self, frame: pd.DataFrame | str | Path, *arguments: Any, **options: Any) -> Any:
        """Attribute the networks' output for windows to tags, times and wavelet bands. It needs torch.

        Args:
            frame: A frame or a file, with a column for each of the model's tags.
            *arguments: `at` and `label`, as in `wcnn.networks.explanation.explain`.
            **options: That function's other arguments.

        Returns:
            An `Explanation`, with sums by tag, time and band, and a plot. If `at` is a list, a list of them.
        """
        # Imported by name, since a model must load and monitor where torch is absent.
        return import_module("wcnn.networks.explanation").explain(self, frame, *arguments, **options)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the model to a directory.

        Args:
            folder: A new or empty directory.
            overwrite: Whether to replace another model there. Nothing else is ever replaced.

        Returns:
            The directory's path.
        """
        return model_directory.save_model(self, Path(folder).expanduser(), overwrite)


def require_model(model: Model | str | Path) -> Model:
    """Return `model`. Raise WcnnError if it is a path."""
    if isinstance(model, str | Path):
        raise WcnnError(f"model must be a Model, not a path. Use wcnn.load({str(model)!r}).")
    return model
