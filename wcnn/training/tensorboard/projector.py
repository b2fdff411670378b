"""Embeddings of validation windows, for TensorBoard's Projector."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.plugins import projector

DIRECTORY_NAME = "embeddings"


def write_embeddings(log_directory: Path, embeddings: Mapping[str, tuple[np.ndarray, pd.DataFrame]]) -> None:
    """Write each name's vectors, points x dimensions, and metadata, with a row for each point.

    `SummaryWriter.add_embedding` converts each number separately, and does not escape tabs in metadata.
    """
    (log_directory / DIRECTORY_NAME).mkdir(exist_ok=True)
    config = projector.ProjectorConfig()
    for name, (vectors, metadata) in embeddings.items():
        paths = {kind: f"{DIRECTORY_NAME}/{name}-{kind}.tsv" for kind in ("tensor", "metadata")}
        np.savetxt(log_directory / paths["tensor"], vectors, fmt="%.4g", delimiter="\t")
        rows = [metadata.columns, *metadata.to_numpy()]
        lines = ["\t".join(" ".join(str(cell).split()) for cell in row) + "\n" for row in rows]
        (log_directory / paths["metadata"]).write_text("".join(lines), encoding="utf-8")
        config.embeddings.add(
            tensor_name=name,
            tensor_shape=vectors.shape,
            tensor_path=paths["tensor"],
            metadata_path=paths["metadata"],
        )
    projector.visualize_embeddings(str(log_directory), config)
