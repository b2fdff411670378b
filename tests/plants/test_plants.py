from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config

import wcnn
from wcnn.plants import simulation, te


@pytest.fixture(scope="module")
def normal_run():
    return wcnn.simulate_run("te", 0)


def test_te_means_match_ricker_optimum(normal_run):
    numbers = [1, 2, 3, 4, 7, 10, 11, 13, 18, 20, 21, 24, 30, 40]
    optimum = [0.194, 5179, 700, 7.83, 2800, 0.087, 83.4, 2765, 62.3, 272.6, 101.9, 27.74, 45.07, 90.09]
    np.testing.assert_allclose(normal_run[[f"xmeas_{i}" for i in numbers]].mean(), optimum, rtol=0.006)
    assert normal_run.shape == (2500, 55)
    assert (normal_run[["xmv_9", "xmv_12"]] == [1, 100]).all(axis=None)


def test_te_valves_lag_sensors(normal_run):
    changes = normal_run.drop(columns=["time", "label"]).diff()
    assert abs(changes["xmeas_8"].corr(changes["xmv_11"])) < 0.15
    assert changes["xmeas_9"].corr(changes["xmv_10"]) == pytest.approx(0.4, abs=0.1)


def test_te_matches_simulink_run(normal_run, get_public_data):
    reference = pd.read_parquet(get_public_data("te_simulink") / "mode3_normal_50.parquet").filter(
        like="xmeas"
    )
    simulated = normal_run[reference.columns]
    assert ((simulated.mean() - reference.mean()).abs() < reference.std()).all()
    assert (simulated.std() / reference.std()).between(0.7, 1.4).all()


def test_idv6_starts_at_label_onset_and_causes_shutdown():
    run = wcnn.simulate_run("te", 6)
    assert (run["label"] == "idv6").argmax() == (run["xmeas_1"] < 0.1).argmax() == 500
    assert (len(run) - 500) / 50 == pytest.approx(6.15, abs=0.25)


def test_te_is_reproducible_and_runs_have_independent_noise(normal_run):
    pd.testing.assert_frame_equal(wcnn.simulate_run("te", 0), normal_run)
    assert (
        abs(wcnn.simulate_run("te", 28)["xmeas_9"][:500].diff().corr(normal_run["xmeas_9"][:500].diff()))
        < 0.2
    )


SHUT_VALVES = te.Valves(steam=0, recycle=0)  # Ricker's optimum of mode 1


@pytest.fixture(scope="module")
def mode_1_run():
    return wcnn.simulate_run(te.plant(1, valves=SHUT_VALVES), 0)


def test_mode_1_means_match_simulink_run(mode_1_run):
    numbers = [1, 2, 3, 4, 10, 11, 13, 18, 20, 21, 24, 30]
    simulated = mode_1_run[[f"xmeas_{i}" for i in numbers] + ["xmv_10", "xmv_11"]]
    reference = [0.267, 3655, 4442, 9.238, 0.212, 92.02, 2704.5, 66.65, 273.0, 102.47, 14.88, 21.72]
    reference += [35.95, 12.35]  # the valves
    assert ((simulated.mean() - reference).abs() < 0.5 * simulated.std()).all()
    np.testing.assert_allclose(simulated.mean(), reference, rtol=0.005)
    assert (mode_1_run[["xmv_5", "xmv_9", "xmv_12"]] == [0, 0, 100]).all(axis=None)


def test_modes_have_independent_noise(normal_run, mode_1_run):
    assert abs(normal_run["xmeas_9"].diff().corr(mode_1_run["xmeas_9"].diff())) < 0.1


def test_mode_3_matches_pinned_values_of_cache_version(normal_run):
    """These values are version 1's. A change to them needs a new `te.VERSION`."""
    last = normal_run[["xmeas_7", "xmeas_9", "xmv_11"]].iloc[-1]
    np.testing.assert_allclose(last, [2799.70227, 121.89446, 87.30104], rtol=1e-6)
    assert (te.plant().name, te.plant().version) == ("te", 1)


def test_mode_1_preset_equals_te_preset_with_50_tags(cli):
    config = wcnn.load_config("te-mode1")
    assert config == wcnn.load_config("te", {"name": "te-mode1", "data.simulate": "te-mode1"})
    with parallel_config("sequential"):
        assert cli("simulate", "te", "runs", "--mode", 1, "--runs", 1, "--faults", 6).code == 0
    assert len(wcnn.load_corpus(config, "runs").tags) == 50
    written = pd.read_parquet("runs/idv6_00.parquet")
    pd.testing.assert_frame_equal(written, wcnn.simulate_run(config.data.simulate, 6, seed=1))


def test_idv6_shuts_down_mode_1_as_published_with_shut_valves():
    run = wcnn.simulate_run(te.plant(1, valves=SHUT_VALVES), 6, seed=1)
    # Wu and Zhao (2021) report a shutdown 7 h after the onset.
    assert (run["label"] == "idv6").sum() / 50 == pytest.approx(7, abs=0.3)


@pytest.mark.parametrize(("valves", "has_effect"), [(None, True), (SHUT_VALVES, False)])
def test_idv16_needs_open_steam_valve(valves, has_effect):
    plant = te.plant(1, te.Schedule(normal_hours=1, fault_hours=10), valves)
    normal, faulty = (plant.simulate(fault, 1.0, np.random.default_rng(0)) for fault in (0, 16))
    assert np.array_equal(normal, faulty) != has_effect


def test_valves_option_sets_valves_and_cache_key(cli):
    with parallel_config("sequential"):
        assert cli("simulate", "te", "runs", "--valves", 30, 70, "--runs", 1, "--faults", 0).code == 0
    run = pd.read_parquet("runs/normal_00.parquet")
    assert (run["xmv_9"].unique().tolist(), run["xmv_5"].max()) == ([30], 70)
    assert len({te.plant(1, valves=valves).name for valves in (None, SHUT_VALVES, (0, 1))}) == 3


def test_custom_schedule_samples_same_trajectory(mode_1_run):
    plant = te.plant(1, te.Schedule(period=180, normal_hours=8, fault_hours=2), SHUT_VALVES)
    run = wcnn.simulate_run(plant, 0).set_index("time")
    assert len(run) == 200
    pd.testing.assert_frame_equal(run[::2], mode_1_run.set_index("time")[:500:5])
    faulty = wcnn.simulate_run(plant, 6)
    assert (faulty["label"] == "idv6").argmax() == (faulty["xmeas_1"] < 0.1).argmax() == 160
    assert plant.name != te.plant(1).name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("te", "runs", "--mode", 2), "Choose mode 1 or 3"),
        (("r22", "runs", "--mode", 1), "Only the plant te"),
        (("te", "runs", "--valves", 0, 101), "from 0 to 100"),
        (("te", "runs", "--faults", 29), "faults 1 to 28"),
    ],
)
def test_cli_rejects_invalid_mode_or_fault(cli, arguments, message):
    result = cli("simulate", *arguments)
    assert result.code == 2
    assert message in result.err
    assert not Path("runs").exists()


def test_unsupported_fault_or_period_is_rejected():
    with pytest.raises(wcnn.WcnnError, match="faults 1 to 28"):
        wcnn.simulate_run("te", 29)
    with pytest.raises(wcnn.WcnnError, match="every 60 s"):
        te.plant(1, te.Schedule(period=60))


def test_missing_kernel_error_gives_install_command(monkeypatch):
    monkeypatch.setattr(te, "find_spec", lambda name: None)
    with pytest.raises(wcnn.WcnnError, match=r"pip install '\.\[te\]'"):
        wcnn.simulate_run("te", 0)


@pytest.mark.parametrize("case", [1, 2, 3])
def test_slow_r22_faults_lower_chloroform_feed_and_keep_set_points(case):
    run = wcnn.simulate_run("r22", case)
    before, after = run[:200], run[600:]
    ratio = [(part["FIQ-3017"] / part["FIQ-3002"]).mean() for part in (before, after)]
    assert 0.9 < ratio[1] / ratio[0] < 0.997
    np.testing.assert_allclose(
        after[["WIA-3001", "TRCA-3001C", "LICA-3003"]].mean(), [9000, 80, 50], rtol=0.01
    )


def test_simulate_writes_one_file_per_run_and_rejects_nonempty_directory(cli):
    assert cli("simulate", "r22", "runs", "--runs", 2, "--faults", "4-5").code == 0
    assert [run.name for run in wcnn.read("runs")] == [
        f"{c}_0{i}.parquet" for c in ("case4", "case5", "normal") for i in (0, 1)
    ]
    second_result = cli("simulate", "r22", "runs")
    assert (second_result.code, len(list(Path("runs").iterdir()))) == (2, 6)


def test_interrupted_simulation_leaves_no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WCNN_CACHE", str(tmp_path))
    write_run = simulation._write_run

    def write_or_interrupt(directory, plant, fault, *rest):
        if fault == 2:
            raise KeyboardInterrupt
        write_run(directory, plant, fault, *rest)

    with parallel_config("sequential"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(simulation, "_write_run", write_or_interrupt)
            simulation.get_or_simulate_runs("r22", runs=1)
        assert not list(tmp_path.rglob("*.parquet"))
        assert len(list(simulation.get_or_simulate_runs("r22", runs=1).iterdir())) == 6
