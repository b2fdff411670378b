"""What one training leaves in each of TensorBoard's tabs."""

import csv
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from google.protobuf import text_format
from sklearn.metrics import precision_score, recall_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.projector import ProjectorConfig
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

import wcnn
from wcnn.training.tensorboard import figures
from wcnn.training.tensorboard.graph import log_graph

FAULT = "[/b]<i>$\\y$|{{7*7}}"


@pytest.fixture(scope="module")
def run(plant, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tensorboard")
    for fault in ("leak", "noise"):
        for seed in range(5):
            frame = plant.make_run(fault, seed, rows=400).rename(columns={"LI-4": "<script>$\\x{$</script>"})
            frame.replace("leak", FAULT).to_parquet(directory / f"{fault}\t{seed}.parquet")
    logs = tmp_path_factory.mktemp("logs")
    settings = {f"model.{stage}.steps": 5 for stage in ("preliminary", "secondary")}
    settings |= {"trainer.figures": True, "trainer.logs": str(logs)}
    with mock.patch.object(figures, "log_figures", wraps=figures.log_figures) as spy:
        model = wcnn.train("plant", directory, plant.settings | settings)
    _, cascade, data = spy.call_args.args
    path = logs / model.summary["logs"]
    events = EventAccumulator(str(path)).Reload()
    return SimpleNamespace(model=model, path=path, events=events, data=data, cascade=cascade)


def read_embeddings(path):
    config = text_format.Parse((path / "projector_config.pbtxt").read_text(), ProjectorConfig())
    return {
        info.tensor_name: (
            np.loadtxt(path / info.tensor_path),
            pd.read_csv(path / info.metadata_path, sep="\t", quoting=csv.QUOTE_NONE),
        )
        for info in config.embeddings
    }


def test_learning_curves_follow_main_metrics(run):
    groups = list(dict.fromkeys(tag.partition("/")[0] for tag in sorted(run.events.Tags()["scalars"])))
    assert groups[:4] == ["hp", "preliminary", "preliminary_val_fdr", "secondary"]
    assert run.events.Tags()["images"] == ["summary_confusion/cascade_test"]


def test_embeddings_are_features_of_labeled_windows(run):
    embeddings = read_embeddings(run.path)
    assert list(embeddings) == ["preliminary", "raw_windows", "window_statistics", "secondary"]
    assert all(len(vectors) == len(metadata) for vectors, metadata in embeddings.values())
    assert set(embeddings["secondary"][1]["class"]) == {"normal", "noise"}

    vectors, metadata = embeddings["preliminary"]
    assert set(metadata["class"]) == {"normal", "noise", FAULT}
    recordings = {" ".join(item.name.split()): item for item in run.data.corpus.recordings["validation"]}
    for index, (label, name, sample_count) in metadata[::40].iterrows():
        stop = sample_count + (1 if label == "normal" else 201)
        assert recordings[name].labels[stop - 1] == label
        window = torch.tensor(recordings[name].values[None, stop - run.model.window : stop])
        expected = run.cascade.preliminary.features(run.cascade.front(window)).detach()[0]
        np.testing.assert_allclose(vectors[index], expected, rtol=2e-3, atol=2e-3)


def test_precision_recall_curve_matches_scikit_learn(run):
    assert f"preliminary_val_pr/{FAULT}" in run.events.Tags()["tensors"]
    windows = run.data.windows("validation")
    indices = np.flatnonzero(windows.is_scored)
    logits = run.cascade.preliminary(windows.get_batch(indices))
    output = run.model.classes.index("noise")
    is_noise, is_predicted = windows.classes[indices] == output, logits.softmax(1)[:, output] >= 42 / 126
    is_predicted = is_predicted.numpy()
    (event,) = run.events.Tensors("preliminary_val_pr/noise")
    *_, precision, recall = make_ndarray(event.tensor_proto)[:, 42]
    assert precision == pytest.approx(precision_score(is_noise, is_predicted))
    assert recall == pytest.approx(recall_score(is_noise, is_predicted))


def test_graph_has_both_stages(run):
    names = " ".join(node.name for node in run.events.Graph().node)
    assert "PooledCNN[preliminary]/Linear[head]" in names
    assert "PooledCNN[secondary]/Linear[head]" in names


def test_untraceable_network_gives_warning_and_no_output(caplog, capsys):
    class Untraceable(torch.nn.Module):
        def forward(self, windows):
            if torch.jit.is_tracing():
                raise NotImplementedError
            return windows

    with SummaryWriter("logs") as writer:
        log_graph(writer, SimpleNamespace(preliminary=Untraceable(), secondary=None, shape=(4, 2)))
    assert "no graph" in caplog.text
    assert capsys.readouterr().out == ""
    assert not EventAccumulator("logs").Reload().Tags()["graph"]
