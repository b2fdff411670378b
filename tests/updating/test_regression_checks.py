"""The checks of a new model against the old one, and what `wcnn update` reports."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.updating import update
from wcnn.updating.update_data import replay_data


def add_noise(frame, tag, std):
    return frame.assign(**{tag: frame[tag] + np.random.default_rng(0).normal(0, std, len(frame))})


@pytest.mark.parametrize("fault", ["leak", "noise"])
@pytest.mark.parametrize("source", ["nothing", "assume_normal", "label", "verdict"])
def test_trained_fault_is_never_learned_as_normal(model, helpers, plant, fault, source):
    data = plant.make_run(fault, 20, rows=1200, onset=0).drop(columns="label")
    settings = helpers.write_log(data, (0, None, "normal")) if source == "verdict" else None
    data = data.assign(label="normal") if source == "label" else data
    with pytest.raises(wcnn.WcnnError, match=f"Update rejected.*{fault}"):
        update(model, data, settings=settings, assume_normal=source == "assume_normal")


def test_recalibration_that_cancels_trained_fault_is_rejected(model, helpers, monkeypatch):
    """The old model's diagnosis is withheld, as where it reads the fault as `unknown`."""

    def replay_without_names(*arguments):
        return replay_data(*arguments).replace({"status": {"fault": "unknown"}})

    monkeypatch.setattr("wcnn.updating.row_selection.replay_data", replay_without_names)
    with pytest.raises(wcnn.WcnnError, match=r"recalibrating LI-4.*would cancel leak"):
        update(
            model,
            helpers.add_offsets(helpers.simulate_run(), helpers.make_step("LI-4", -5)),
            assume_normal=True,
        )


def test_recalibration_keeps_trained_faults_without_history(model, helpers, plant):
    offsets = helpers.make_step("FI-1", 10)
    new = update(model, helpers.add_offsets(helpers.simulate_run(), offsets).assign(label="normal"))
    assert (
        "Still named, in episodes synthesized from the class profiles: leak, noise."
        in new.summary["findings"]
    )
    assert not new.predict(helpers.add_offsets(helpers.simulate_run(2, 500), offsets))["alarm"].any()
    for fault in ("leak", "noise"):
        readings = new.predict(helpers.add_offsets(plant.make_run(fault, 20), offsets))[260:]
        assert (readings["alarm"] & (readings["label"] == fault)).mean() > 0.9


def test_faults_without_profiles_are_reported_as_not_checked(model, helpers):
    old = replace(model, profiles=None, config=model.config.updated({"monitor.unknown": False}))
    assert "Not checked" in helpers.get_messages(update(old, helpers.simulate_run(7)))


def test_tag_whose_smallest_step_grew_is_named(detector, helpers):
    new = update(detector, add_noise(helpers.simulate_run(), "PI-3", 8), assume_normal=True)
    steps = [new.summary["smallest_steps"]["PI-3"], detector.summary["smallest_steps"]["PI-3"]]
    assert steps[0] > 5 * steps[1]
    assert "grew on PI-3" in helpers.get_messages(new)
    assert new.predict(add_noise(helpers.simulate_run(2, 1000), "PI-3", 8))["alarm"].mean() < 0.02


@pytest.mark.parametrize("sizes", [[0, 0, 50, 0, 0, 0], [3] * 6])
def test_insensitive_model_is_rejected(detector, helpers, sizes):
    noise = np.random.default_rng(0).normal(size=(2000, 6)) * helpers.stds * sizes
    with pytest.raises(wcnn.WcnnError, match=r"Update rejected: the smallest step.*PI-3"):
        update(detector, helpers.add_offsets(helpers.simulate_run(), noise), assume_normal=True)


def test_annotation_that_would_hide_labeled_fault_is_rejected(detector, helpers):
    data = helpers.add_offsets(helpers.simulate_run(), helpers.make_step("FI-1", 6), 600, 615)
    data = helpers.add_offsets(data, helpers.make_step("FI-1", 3), 1200, 1210)
    with pytest.raises(wcnn.WcnnError, match="detects 0 of this data's faults"):
        update(detector, data, settings=helpers.write_log(data, (601, 630, "normal"), (1201, 1220, "surge")))


def test_update_accepts_choked_well(get_public_data):
    directory = get_public_data("plants/update/well6")
    folds = pd.read_csv(directory / "folds.csv")
    train, test = (
        [pd.read_parquet(directory / name) for name in folds["file"][folds["split"] == split]]
        for split in ("train", "test")
    )
    new = update(wcnn.train("detector", train, {"trainer.figures": False}), test[:10])
    assert any("grew on T-JUS-CKP" in message for message in new.summary["findings"])
    assert new.summary["update"]["new"]["in_alarm"] < 5 < new.summary["update"]["old"]["in_alarm"]


def test_overlap_with_training_data_is_reported(detector, helpers):
    training = helpers.simulate_run(0, 6000)
    assert "includes held-out rows" in helpers.get_messages(
        update(detector, training[4000:].round({"FI-1": 2}))
    )
    new = update(detector, helpers.simulate_run())
    assert "learned from this data" not in helpers.get_messages(new)
    assert "includes held-out rows" in helpers.get_messages(update(new, helpers.simulate_run()[:1000]))
    stored = replace(
        detector, summary={key: value for key, value in detector.summary.items() if key != "row_digests"}
    )
    assert "does not record its training rows" in helpers.get_messages(update(stored, training[4000:]))


def test_command_compares_models_and_leaves_old_one_unchanged(detector, helpers, cli):
    detector.save("old")
    contents = {file: file.read_bytes() for file in Path("old").iterdir()}
    data = helpers.add_offsets(helpers.simulate_run(), helpers.make_step("TI-2", 8), start=800)
    Path("march").mkdir()
    data[:1000].to_csv("march/1.csv", index=False)
    data[1000:].to_csv("march/2.csv", index=False)
    rejected = cli("update", "old", "march", "--out", "assumed")
    assert (rejected.code, Path("assumed").exists()) == (2, False)
    assert "Recalibrated: TI-2" in cli("update", "old", "march", "--out", "assumed", "--assume-normal").out

    helpers.write_log(data, (801, None, "normal"))
    Path("alarms.csv").rename("march/alarms.csv")
    script = (
        "import sys; from wcnn.cli import app; app(standalone_mode=False);"
        "assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    arguments = ["update", "old", "march", "--alarms", "march/alarms.csv", "--out"]
    result = subprocess.run([sys.executable, "-c", script, *arguments, "new"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"False alarms 1 0", "Time in alarm, % 100.0 0.0", "Faults caught 0 of 0 0 of 0"} <= set(lines)
    assert f"{data['time'][801]} normal yes learned as normal" in lines
    assert any(line.startswith("TI-2 0.") for line in lines)
    assert wcnn.load("new").summary["updated_from"] == [compute_model_fingerprint(detector)]
    assert sum(file.stat().st_size for file in Path("new").iterdir()) < 1.3 * sum(map(len, contents.values()))

    for out in ("old", "old/newer"):
        assert "never changed" in cli(*arguments, out, "--overwrite").err
    assert {file: file.read_bytes() for file in Path("old").iterdir()} == contents
