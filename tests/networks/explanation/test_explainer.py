import sys
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pywt
import torch

import wcnn
from wcnn.config import WaveletConfig
from wcnn.networks import PooledCNN
from wcnn.networks.explanation.explainer import explain
from wcnn.networks.explanation.integrated_gradients import compute_mean_gradients, split_into_bands

FIXTURES = Path(__file__).parents[2] / "fixtures"


def test_mean_gradient_of_product_matches_closed_form():
    start = torch.tensor([[1.0, 2.0], [0, 0]], dtype=torch.float64)
    end = torch.tensor([[3.0, 8.0], [-2, 2]], dtype=torch.float64)
    np.testing.assert_allclose(compute_mean_gradients(lambda x: x.prod(1), start, end), [[5, 2], [1, -1]])


@pytest.mark.parametrize("steepness", [1, 1e3, 1e5, "jump"])
def test_steep_or_discontinuous_function_is_fully_attributed(steepness):
    weights = torch.tensor([3.0, 1.0, -2.0, 0.0], dtype=torch.float64)

    def compute_output(x):
        level = x @ weights - 0.0137
        return 0.1 * level + (level > 0) if steepness == "jump" else (steepness * level).sigmoid()

    ends = torch.stack([torch.zeros_like(weights), torch.ones_like(weights)])
    change = compute_output(ends).diff().item()
    np.testing.assert_allclose(
        compute_mean_gradients(compute_output, *ends[:, None])[0], change * weights / 2, atol=1e-3
    )


@pytest.mark.parametrize(("name", "level", "rows"), [("db2", 3, 50), ("haar", 2, 37), ("db5", 1, 50)])
def test_bands_match_pywavelets(name, level, rows):
    signal = np.random.default_rng(0).normal(size=(rows, 3))
    bands = split_into_bands(torch.tensor(signal), WaveletConfig(name=name, level=level))
    expected = pywt.mra(signal, name, level, axis=0, transform="dwt", mode="symmetric")
    np.testing.assert_allclose(bands, expected, atol=1e-5)


@pytest.fixture(scope="module")
def loaded_model(saved_model_path):
    return wcnn.load(saved_model_path)


def test_leak_is_attributed_to_tag_onset_and_approximation_band(loaded_model, plant):
    frame = plant.make_run("leak", 70)
    explanation = explain(loaded_model, frame, at=frame["time"][220], baselines=2)
    assert (explanation.label, explanation.tags.index[0], explanation.bands.idxmax()) == (
        "leak",
        "LI-4",
        "A3",
    )
    assert explanation.times.index.tolist() == frame["time"][221 - len(explanation.times) : 221].tolist()
    assert explanation.times[frame["time"][200] :].sum() > 0.8 * explanation.times.sum()
    np.testing.assert_allclose(
        explanation.window.iloc[-1], frame.loc[220, plant.tags].astype(float), rtol=1e-6
    )
    assert explanation.table().groupby("tag")["part"].sum()["LI-4"] == pytest.approx(explanation.tags["LI-4"])
    explanation.plot().savefig(BytesIO())


def test_noise_is_attributed_to_tag_and_detail_bands(loaded_model, plant):
    frame = plant.make_run("noise", 71).drop(columns="time")
    for rows, normal in ((frame, None), (frame[300:], frame[:200])):
        explanation = explain(loaded_model, rows, normal=normal, baselines=2)
        assert (explanation.label, explanation.tags.index[0]) == ("noise", "PI-3")
        assert explanation.bands[["D1", "D2"]].sum() > explanation.bands["A3"]
        assert explanation.times.index[-1] == len(rows) - 1


@pytest.mark.parametrize("fault", ["leak", "noise"])
def test_explain_without_normal_rows_raises(loaded_model, plant, fault):
    with pytest.raises(wcnn.WcnnError, match=r"no baseline.*`normal`"):
        explain(loaded_model, plant.make_run(fault, 71)[300:])


@pytest.mark.parametrize("name", ["format-2/cnn", "format-1/paper"])
def test_attributions_sum_to_change_in_exported_probability(name):
    import onnxruntime

    model = wcnn.load(FIXTURES / name)
    frame = pd.read_csv(FIXTURES / "model-format-1.csv")
    readings = model.predict(frame)
    ends = [readings.index[readings["window_label"] == label][60] for label in model.classes[1::-1]]
    window, normal = (frame.loc[end - model.window + 1 : end] for end in ends)
    explanation = explain(model, window, normal=normal, baselines=1)
    session = onnxruntime.InferenceSession(wcnn.export(model, "model.onnx"))
    windows = np.stack([window[model.tags], normal[model.tags]]).astype(np.float32)
    (probabilities,) = session.run(None, {"windows": windows})
    assert explanation.values.sum() == pytest.approx(probabilities[0, 1] - probabilities[1, 1], abs=0.003)
    assert abs(explanation.residual) < 0.003 < explanation.values.sum()


def test_window_with_failed_sensor_is_imputed_as_in_monitor(loaded_model, plant):
    frame = plant.make_run("leak", 72, rows=300)
    frame.loc[270:, "TI-2"] = np.nan
    explanation = explain(loaded_model, frame, baselines=1)
    assert explanation.label == loaded_model.predict(frame)["window_label"].iloc[-1]
    assert explanation.window.notna().all(axis=None)


def test_custom_network_is_never_imported_and_can_be_passed(loaded_model, plant, monkeypatch):
    Path("elsewhere.py").write_text("raise SystemExit('It was imported.')")
    monkeypatch.syspath_prepend(Path.cwd())
    stage = loaded_model.config.model.preliminary
    custom_model = replace(
        loaded_model, config=loaded_model.config.updated({"model.preliminary.network": "elsewhere.Net"})
    )
    frame = plant.make_run("leak", 73, rows=300)
    with pytest.raises(wcnn.WcnnError, match=r"elsewhere\.Net"):
        explain(custom_model, frame)
    assert "elsewhere" not in sys.modules

    class Net(PooledCNN):
        def __init__(self, rows, columns, classes):
            super().__init__(rows, columns, classes, stage)

    expected = explain(loaded_model, frame, baselines=1).values
    instance = Net(len(expected[0]), 12, 3)
    weights = instance.mix.weight.detach().clone()
    for network in (Net, instance):
        explanation = explain(custom_model, frame, baselines=1, networks={"preliminary": network})
        np.testing.assert_allclose(explanation.values, expected)
    assert instance.mix.weight.equal(weights)

    instance.activation = torch.nn.Softplus(0.01)
    with pytest.raises(wcnn.WcnnError, match="do not reproduce its probabilities"):
        explain(custom_model, frame, networks={"preliminary": instance})
    with pytest.raises(wcnn.WcnnError, match="do not fit"):
        explain(custom_model, frame, networks={"preliminary": torch.nn.Identity()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": "2026-03-13 00:10"}, "No window was scored"),
        ({"at": ["2026-03-13 01:50", "2026-03-13 00:10"]}, "No window was scored at 2026-03-13 00:10"),
        ({"at": "2020-01-01"}, "begins at"),
        ({"at": "soon"}, "cannot be 'soon'"),
        ({"at": "2026-04-13 01:00"}, "The data ends at"),
        ({"label": "fire"}, "no class fire"),
        ({"wavelet": "none"}, "wavelet"),
        ({"level": 9}, "level"),
        ({"baselines": 0}, "baselines"),
        ({"networks": PooledCNN}, "by stage"),
    ],
)
def test_invalid_arguments_are_rejected(loaded_model, plant, arguments, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        explain(loaded_model, plant.make_run(rows=120), **arguments)


def test_explain_rejects_detector_only_model(plant):
    with pytest.raises(wcnn.WcnnError, match="no network"):
        explain(wcnn.load(FIXTURES / "format-1" / "detector"), plant.make_run())


def test_at_is_parsed_with_configured_date_order(loaded_model, plant):
    frame = plant.make_run("leak", 7).assign(time=pd.date_range("2026-04-03", periods=500, freq="min"))
    frame.to_csv("today.csv", index=False, date_format="%d/%m/%Y %H:%M")
    model = loaded_model.with_settings({"data.date_order": "dmy"})
    by_text = explain(model, "today.csv", at="03/04/2026 05:00")
    assert by_text.probability == pytest.approx(explain(model, frame[:301]).probability)


def test_many_windows_match_separate_calls(loaded_model, plant, monkeypatch):
    monkeypatch.setattr(
        "wcnn.networks.explanation.explainer.PAIR_BATCH_SIZE", 3
    )  # It splits a window's pairs.
    frame = plant.make_run("leak", 74, rows=280)
    times = frame["time"][[260, 150, 215, 260]]
    explanations = loaded_model.explain(frame, at=times, baselines=2)
    assert [item.label for item in explanations] == ["leak", "normal", "leak", "leak"]
    assert [item.times.index[-1] for item in explanations] == times.tolist()
    for time, actual in zip(times[:3], explanations):
        expected = loaded_model.explain(frame, at=time, baselines=2)
        np.testing.assert_allclose(actual.values, expected.values, atol=1e-4)
        pd.testing.assert_frame_equal(actual.normal, expected.normal)
        assert abs(actual.residual) < 0.003
    assert loaded_model.explain(frame, at=[]) == []
