import json
import pickle
import shutil
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import wcnn
from wcnn import filesystem
from wcnn.monitoring.persistence import model_directory
from wcnn.networks.cascade_loading import load_cascade


def change_weights(model):
    tensors = dict(model.classifier.tensors)
    tensors["preliminary.head.bias"] = tensors["preliminary.head.bias"] + 1
    return replace(model, classifier=replace(model.classifier, tensors=tensors))


def test_state_of_model_with_different_weights_is_rejected(model, plant):
    wcnn.Monitor(model, "state").update(dict.fromkeys(plant.tags, 1.0))
    wcnn.Monitor(model.with_settings({"monitor.on_delay": 5}), "state")
    with pytest.raises(wcnn.WcnnError, match="another model"):
        wcnn.Monitor(change_weights(model), "state")


def test_model_is_immutable_and_picklable(model, plant, assert_readings_equal):
    with pytest.raises(FrozenInstanceError):
        model.period = 1
    with pytest.raises(ValueError, match="read-only"):
        model.calibration.label_cusum.thresholds[0] = 1
    expected = model.predict(plant.make_run("leak"))
    assert_readings_equal(pickle.loads(pickle.dumps(model)).predict(plant.make_run("leak")), expected)


def test_tilde_expands_to_home_directory(detector, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    detector.save("~/x")
    assert [path.name for path in Path().iterdir()] == ["home"]
    assert wcnn.load("~/x").tags == detector.tags


def test_saved_detector_keeps_readings(detector, plant, assert_readings_equal):
    assert_readings_equal(
        wcnn.load(detector.save("d")).predict(plant.make_run("leak")),
        detector.predict(plant.make_run("leak")),
    )


def test_save_preserves_other_models_and_directories(model, detector):
    Path("mine").mkdir()
    Path("mine/notes").write_text("keep")
    for target in ("mine", "mine/notes"):
        with pytest.raises(wcnn.WcnnError, match="not a model"):
            model.save(target, overwrite=True)
    model.save("m")
    model.save("m")
    for other in (detector, model.with_settings({"monitor.on_delay": 9})):
        with pytest.raises(wcnn.WcnnError, match="another model"):
            other.save("m")
    shutil.copy("mine/notes", "m")
    detector.save("m", overwrite=True)
    assert wcnn.load("m").classes == ["normal"]
    assert (Path("m/notes").read_text(), len(list(Path("m").iterdir()))) == ("keep", 3)


def test_interrupted_save_is_atomic(model, detector, monkeypatch):
    model.save("m")
    write = filesystem.write_atomically

    def write_or_interrupt(target, content):
        if target.name == filesystem.METADATA_FILE_NAME:
            raise KeyboardInterrupt
        write(target, content)

    monkeypatch.setattr(filesystem, "write_atomically", write_or_interrupt)
    for target in ("m", "new"):
        with pytest.raises(KeyboardInterrupt):
            detector.save(target, overwrite=True)
    assert wcnn.load("m").classes == model.classes
    assert [path.name for path in Path().iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "Upgrade wcnn"),
        ({"constants": {}}, "no entry"),
        ({"tags": ["a"]}, "damaged"),
        ({"files": {"tensors": {"name": "gone", "sha256": "0"}}}, "damaged"),
        (None, "damaged"),
    ],
)
def test_damaged_or_newer_model_raises_error(saved_model_path, change, message):
    path = Path(shutil.copytree(saved_model_path, "m"), "model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else path.read_text()[:99])
    with pytest.raises(wcnn.WcnnError, match=message):
        wcnn.load("m")


@pytest.mark.parametrize("pattern", ["*.onnx", "*.safetensors"])
def test_modified_file_fails_checksum(saved_model_path, pattern):
    (file,) = Path(shutil.copytree(saved_model_path, "m")).glob(pattern)
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(wcnn.WcnnError, match="checksum"):
        wcnn.load("m")


def test_model_above_size_limit_is_rejected(saved_model_path, monkeypatch):
    monkeypatch.setattr(model_directory, "MAX_FILE_BYTES", 1000)
    with pytest.raises(wcnn.WcnnError, match="limit"):
        wcnn.load(saved_model_path)


@pytest.mark.parametrize("is_paper_config", [False, True])
def test_onnx_export_matches_model_at_any_batch_size(cli, model, plant, is_paper_config):
    if is_paper_config:
        small = {f"model.{stage}.layers": "Conv(4)-Pool-FC(16)" for stage in ("preliminary", "secondary")}
        model = wcnn.train(
            "r22-paper", plant.make_history(), plant.settings | small | {"model.hard": ["leak", "noise"]}
        )
    assert cli("export", model.save("m"), "m.onnx").code == 0
    assert [path.name for path in Path().glob("m.*")] == ["m.onnx"]
    assert str(Path(wcnn.__file__).parent).encode() not in Path("m.onnx").read_bytes()
    session, frame = onnxruntime.InferenceSession("m.onnx"), plant.make_run("noise", 8)
    metadata = {
        name: json.loads(text)
        for name, text in session.get_modelmeta().custom_metadata_map.items()
        if name in ("tags", "classes")
    }
    assert metadata == {"tags": plant.tags, "classes": model.classes}
    windows = (
        torch.tensor(frame[plant.tags].to_numpy(np.float32)).unfold(0, 50, 1).transpose(1, 2).contiguous()
    )
    cascade = load_cascade(model.classifier.tensors, model.config.model, model.classes, model.hard)
    expected = cascade(windows).detach().numpy() @ model.calibration.adjustment
    expected /= expected.sum(axis=1, keepdims=True)
    for batch_size in (1, 7, len(windows)):
        (probabilities,) = session.run(None, {"windows": windows[:batch_size].numpy()})
        np.testing.assert_allclose(probabilities, expected[:batch_size], atol=1e-4)
    assert (
        np.array(model.classes)[probabilities.argmax(1)].tolist()
        == model.predict(frame)["window_label"][49:].tolist()
    )
