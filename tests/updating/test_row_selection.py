"""An update learns as normal only what the old model finds normal, or the user declares normal."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import wcnn
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.updating import update
from wcnn.updating.row_selection import select_rows
from wcnn.updating.update_data import read_update_data


def generate_plant(seed, row_count=12_000):
    """Return a detector of a random plant, stationary for an even seed, and 8,000 rows that follow."""
    rng = np.random.default_rng(seed)
    tag_count = rng.integers(4, 10)
    factors = lfilter([0.6], [1, -0.8], rng.normal(size=(row_count, 2)), axis=0)
    values = factors @ rng.normal(size=(2, tag_count)) + rng.normal(size=(row_count, tag_count))
    if seed % 2:
        periods, phases = rng.uniform(700, 1500, tag_count), rng.uniform(0, 7, tag_count)
        values += 3 * np.sin(2 * np.pi * np.arange(row_count)[:, None] / periods + phases)
    frame = pd.DataFrame(values + rng.uniform(50, 500, tag_count)).add_prefix("T")
    frame.insert(0, "time", pd.date_range("2026-01-01", periods=row_count, freq="min"))
    model = wcnn.train("detector", frame[:4000], {"trainer.figures": False})
    assert model.detector.is_stationary == (seed % 2 == 0)
    return model, frame[4000:].reset_index(drop=True), rng


def add_fault(model, frame, tag, sizes):
    return frame.assign(**{tag: frame[tag] + sizes * model.guard.std[model.tags.index(tag)]})


@pytest.mark.parametrize("seed", range(4))
def test_unannotated_fault_is_never_learned(seed):
    old, frame, rng = generate_plant(seed)
    data, unseen = frame[:6000], frame[6000:7000]
    index = np.arange(len(data))
    onset, size = rng.integers(3600, 4000), rng.choice([-1, 1]) * rng.uniform(20, 40)
    shapes = {
        "step": index >= onset,
        "pulse": (index >= onset) & (index < onset + rng.integers(100, 1000)),
        "ramp": np.clip((index - onset) / rng.uniform(300, 2000), 0, 1),
        "at the start": index < rng.integers(20, 1500),
        "throughout": index >= 0,
        "slow ramp": index / len(index),
    }
    updated_shape = list(shapes)[seed]
    for shape, profile in shapes.items():
        tag = rng.choice(old.tags)
        faulty = add_fault(old, data, tag, size * profile)
        if shape in ("throughout", "slow ramp"):
            with pytest.raises(wcnn.WcnnError, match="--assume-normal"):
                update(old, faulty)
            continue
        selection = select_rows(old, read_update_data(old, faulty, [], False))
        assert np.abs(size * profile)[selection.learned | selection.held_out].max() < 1.5, shape
        if shape == updated_shape:
            new = update(old, faulty)
            assert new.predict(unseen)["alarm"].sum() <= old.predict(unseen)["alarm"].sum()
            assert new.predict(add_fault(old, unseen, tag, size))["alarm"].any()


@pytest.mark.parametrize("seed", range(4))
def test_accepted_state_is_normal_and_large_move_from_it_alarms(seed):
    old, frame, rng = generate_plant(seed)
    tag_count = len(old.tags) if seed >= 2 else 1  # a new load, or a recalibration
    offsets = (
        rng.choice([-1, 1]) * rng.uniform(45, 90) * old.guard.std * (np.arange(len(old.tags)) < tag_count)
    )
    frame.loc[rng.choice([0, 1000]) :, old.tags] += offsets
    update(old, frame[:4000], assume_normal=True).save("new")
    new, unseen = wcnn.load("new"), frame[4000:7000]
    assert new.predict(unseen)["alarm"].mean() < 0.02
    for sign in (-1, 1):
        for sizes in (20, np.minimum(np.arange(len(unseen)) / 120, 20)):
            readings = new.predict(add_fault(old, unseen, "T0", sign * sizes))
            assert any("T0" in tags for tags in readings["tags"][readings["alarm"]])


@pytest.mark.parametrize(
    "source", ["verdict", "label", "assume_normal", "empty verdict", "empty label", "nothing"]
)
def test_lasting_alarm_is_learned_only_if_declared_normal(detector, helpers, source):
    offsets = helpers.make_step("TI-2", 8)
    data = helpers.add_offsets(helpers.simulate_run(), offsets, start=1200)
    settings = helpers.write_log(data, (1201, None, "normal" if source == "verdict" else ""))
    if source.endswith("label"):
        data["label"] = "normal" if source == "label" else ""
    settings = None if source.endswith(("label", "nothing")) else settings
    new = update(detector, data, settings=settings, assume_normal=source == "assume_normal")
    is_learned = not source.startswith(("empty", "nothing"))
    assert (
        helpers.is_in_control(new, helpers.add_offsets(helpers.simulate_run(2, 600), offsets)) == is_learned
    )
    assert helpers.is_in_control(new, helpers.simulate_run(2, 600)) != is_learned
    assert new.summary["update"]["unjudged"] == (not is_learned)


def test_data_that_is_mostly_in_alarm_is_rejected(detector, helpers):
    offsets = helpers.make_step("TI-2", 20)
    data = helpers.add_offsets(
        helpers.add_offsets(helpers.simulate_run(rows=3000), offsets, stop=800), offsets, start=2000
    )
    with pytest.raises(wcnn.WcnnError, match=r"without a verdict.*TI-2.*--assume-normal"):
        update(detector, data)


@pytest.mark.parametrize("is_labeled", [False, True])
def test_drift_after_unannotated_alarm_is_not_learned(nonstationary, helpers, is_labeled):
    detector, data = nonstationary
    data = helpers.add_offsets(data[:2000], helpers.make_step("TI-2", 20), start=400)
    assert (detector.predict(data)["status"][1000:] == "drifted").mean() > 0.9
    settings = helpers.write_log(data, (401, 600, ""))
    with pytest.raises(wcnn.WcnnError, match="without a verdict"):
        update(detector, data.assign(label="normal") if is_labeled else data, settings=settings)


def test_warm_up_and_labeled_fault_without_alarm_are_not_learned(detector, helpers):
    data = helpers.simulate_run()
    settings = helpers.write_log(data, (600, 900, "wear"))
    selection = select_rows(detector, read_update_data(detector, data, [settings["data.events"]], False))
    assert not selection.readings["alarm"].any()
    assert not selection.learned[np.r_[: detector.warm_up_rows, 550:1000]].any()
    assert selection.learned[np.r_[detector.warm_up_rows : 550, 1001:1200]].all()


def test_labeled_fault_is_not_learned_under_assume_normal(detector, helpers):
    offsets = helpers.make_step("TI-2", 8)
    data = helpers.add_offsets(
        helpers.add_offsets(helpers.simulate_run(), offsets), helpers.make_step("LI-4", 6), start=900
    )
    settings = helpers.write_log(data, (900, None, "overflow")) | {"model.cnn": False}
    new = update(detector, data, settings=settings, assume_normal=True)
    unseen = helpers.add_offsets(helpers.simulate_run(2, 1000), offsets)
    assert helpers.is_in_control(new, unseen)
    assert helpers.is_step_detected(new, unseen)


def test_annotation_covers_only_its_own_period(detector, helpers):
    data = helpers.add_offsets(helpers.simulate_run(rows=3000), helpers.make_step("TI-2", 20), start=2000)
    new = update(detector, data, settings=helpers.write_log(data, (2001, 2030, "normal")))
    assert helpers.is_in_control(new, helpers.simulate_run(2, 600))
    assert not new.summary["update"]["annotations"][0]["used"]


@pytest.mark.parametrize(
    ("size", "verdict", "is_learned"), [(6, "normal", True), (6, "", False), (30, "normal", False)]
)
def test_transient_is_learned_if_annotated_and_small(detector, helpers, size, verdict, is_learned):
    data, unseen = (
        helpers.add_offsets(helpers.simulate_run(seed), helpers.make_step("FI-1", size), 1000, 1015)
        for seed in (1, 2)
    )
    new = update(detector, data, settings=helpers.write_log(data, (1001, 1030, verdict)))
    assert new.predict(unseen)["alarm"].any() != is_learned
    assert ("too large to learn" in helpers.get_messages(new)) == (size == 30)
    assert helpers.is_step_detected(new, helpers.simulate_run(2, 1000))


@pytest.mark.parametrize("start", [560, 780])
def test_annotated_transient_beside_another_alarm_is_learned(detector, helpers, start):
    upset, transient = helpers.make_step("TI-2", 20), helpers.make_step("FI-1", 6)
    data = helpers.add_offsets(
        helpers.add_offsets(helpers.simulate_run(), upset, 630, 660), transient, start, start + 15
    )
    settings = helpers.write_log(data, (631, 720, ""), (start + 1, start + 30, "normal"))
    new = update(detector, data, settings=settings)
    metrics = new.summary["update"]
    assert [item["used"] for item in metrics["annotations"]] == [True]
    assert (metrics["old"]["harmless_raised"], metrics["new"]["harmless_raised"]) == (1, 0)
    assert metrics["new"]["unjudged_raised"] == 1
    assert helpers.is_step_detected(new, helpers.simulate_run(2, 1000), "TI-2")


def test_every_annotation_is_listed(detector, helpers, plant):
    data = helpers.simulate_run(rows=3300)
    data.loc[700:900, plant.tags] = np.random.default_rng(0).normal(0, 0.01, (201, 6))
    data = helpers.add_offsets(data, helpers.make_step("TI-2", 8), start=2900)
    alarms = [
        (200, 220, "ok"),
        (701, 990, "normal"),
        (1500, 1510, "drip"),
        (2901, 2999, "normal"),
        (3100, 3200, "normal"),
    ]
    new = update(detector, data[:3000], settings=helpers.write_log(data, *alarms))
    reasons = ["learned as normal", "stops", "no networks", "300 normal rows", "no row"]
    for annotation, (start, _, _), reason in zip(
        new.summary["update"]["annotations"], alarms, reasons, strict=True
    ):
        assert annotation["start"] == str(data["time"][start])
        assert reason in annotation["reason"]
        assert annotation["used"] == (start == 200)
    assert "data.stopped" in helpers.get_messages(new)
    assert helpers.is_step_detected(new, helpers.simulate_run(2, 1000))


def test_held_out_rows_do_not_change_new_model(detector, helpers):
    data = helpers.add_offsets(helpers.simulate_run(), 6 * helpers.load_offsets)
    new = update(detector, data, assume_normal=True)
    metrics = new.summary["update"]
    assert metrics["held_out_rows"] == int(0.3 * (metrics["learned_rows"] + metrics["held_out_rows"]))
    other = update(
        detector,
        helpers.add_offsets(data, 0.2 * helpers.load_offsets, start=-metrics["held_out_rows"]),
        assume_normal=True,
    )
    assert compute_model_fingerprint(other) == compute_model_fingerprint(new)


def test_short_recordings_are_learned_after_their_warm_ups(detector, helpers):
    data = helpers.simulate_run(rows=3000)
    metrics = update(detector, [data[start : start + 120] for start in range(0, 3000, 200)]).summary["update"]
    assert metrics["learned_rows"] + metrics["held_out_rows"] == 15 * (120 - detector.warm_up_rows)


def test_too_few_rows_are_rejected(detector, helpers):
    with pytest.raises(wcnn.WcnnError, match=r"only 151 of 200 rows.*longer period"):
        update(detector, helpers.simulate_run(rows=200))


def test_accepted_alarm_does_not_move_guard_of_tag_that_only_drifted():
    old, frame, _ = generate_plant(1)
    frame = add_fault(old, frame, "T0", np.interp(frame.index, [0, 3000, 5000, 8000], [0, 12, 12, 22]))
    frame = add_fault(old, frame, "T1", 12 * frame.index.isin(range(300, 315)))
    assert old.predict(frame)["alarm"][300:315].any()
    new = update(old, frame[:5000], assume_normal=True)
    assert new.guard.compute_distances(frame[old.tags][4000:5000].to_numpy())[:, 0].mean() > 10
    assert new.predict(frame)["alarm"][5000:].any()
