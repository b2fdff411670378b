"""A stored study resumes only with its own settings and data."""

import logging
import shutil
from pathlib import Path

import pytest

import wcnn
from wcnn.config import presets
from wcnn.data.dataset import Corpus
from wcnn.training import Fitter
from wcnn.training.tuning.samplers import decode_parameters
from wcnn.training.tuning.study import open_storage, restore_config
from wcnn.training.tuning.study_metadata import IMPLIED_IN_FORMAT_1

FIXTURES = Path(__file__).parents[2] / "fixtures"
EARLIER_DEFAULTS = {"search.pruner": "median"}  # of formats 1 and 2
FIXTURE_DATA = FIXTURES / "model-format-1.csv"


def resume_fixture(version, data=FIXTURE_DATA, settings=None, trials=2):
    """Resume a fixture study of two trials. Never regenerate the fixtures: they represent users' files."""
    name = f"study-format-{version}"
    if not Path(f"{name}.journal").exists():
        shutil.copy(FIXTURES / f"{name}.journal", ".")
    return wcnn.search(FIXTURES / f"{name}.yaml", data, settings, trials=trials, storage=f"{name}.journal")


def change_defaults(monkeypatch, settings):
    """Simulate a later release, in which `settings` are the defaults of every config."""

    class ChangedDefaultsConfig(wcnn.Config):
        def with_defaults(self, changes):
            return super().with_defaults(settings | changes)

    def load_config(source, choices=None):
        if isinstance(source, wcnn.Config):
            return source.updated(choices)
        with monkeypatch.context() as patch:
            patch.setattr(presets, "Config", ChangedDefaultsConfig)
            return presets.load_config(source, choices)

    monkeypatch.setattr(wcnn, "load_config", load_config)
    monkeypatch.setattr("wcnn.training.tuning.search.load_config", load_config)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_study_opens_and_resumes(version):
    result = resume_fixture(version, trials=3)
    assert sorted(result.table["trial"]) == [0, 1, 2]
    record = result.study.user_attrs["wcnn"]
    assert record["format"] == 3
    assert record["settings"]["search.pruner"] == "median"
    assert result.table[["validation_fdr", "weights"]].notna().all(axis=None)
    assert result.study.metric_names == ["validation_fdr"]
    assert {"split.seed", "data.hold", "model.window", "search.space"} <= set(record["settings"])
    assert not {"data.path", "data.events", "the data"} & set(record["settings"])


def test_format_1_study_resumes_without_sensor_dropout_or_joined_files():
    best_config = resume_fixture(1, trials=3).config
    assert not best_config.data.join
    assert best_config.model.preliminary.dead_share == best_config.model.secondary.dead_share == 0


def test_format_1_study_migrates_only_with_original_data(plant, monkeypatch):
    with pytest.raises(wcnn.WcnnError, match="differs in the data"):
        resume_fixture(1, plant.make_history())
    assert Path("study-format-1.journal").read_bytes().count(b'"format":3') == 0
    resume_fixture(1)
    # After the migration, the study still resumes if the preprocessing changes.
    monkeypatch.setattr(Corpus, "digest", lambda self: "prepared in another way")
    assert len(resume_fixture(1).table) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_study_keeps_stored_settings_after_defaults_change(version, monkeypatch, caplog):
    implied = IMPLIED_IN_FORMAT_1 if version == 1 else None
    stored = wcnn.load_config(FIXTURES / f"study-format-{version}.yaml", implied)
    new_defaults = {
        "model.window": 32,
        "model.preliminary.learning_rate": 0.5,
        "model.secondary.wavelet": None,
    }
    if version == 2:
        new_defaults |= {"split.validation": 0.3, "data.ignore": ["FI-1"]}
    change_defaults(monkeypatch, new_defaults)
    assert wcnn.load_config(FIXTURES / f"study-format-{version}.yaml").model.window == 32
    trained = []
    stage = Fitter.stage

    def record_and_fit_stage(self, data):
        trained.append((data.config.model.window, data.settings.learning_rate, data.corpus.tags[0]))
        return stage(self, data)

    monkeypatch.setattr(Fitter, "stage", record_and_fit_stage)
    with caplog.at_level(logging.INFO, "wcnn"):
        result = resume_fixture(version, trials=3)
    assert trained == [(50, 0.008, "FI-1")]
    stored = stored.updated(EARLIER_DEFAULTS)
    assert result.config == stored.updated(decode_parameters(stored.search, result.study.best_trial))
    assert caplog.text.count("Keeping the study's model.window=50") == 1
    assert "model.lags" not in caplog.text


def test_stored_settings_override_changed_preset():
    journal = shutil.copy(FIXTURES / "study-format-2.journal", ".")
    stored = wcnn.load_config(FIXTURES / "study-format-2.yaml", EARLIER_DEFAULTS)
    resumed = restore_config(wcnn.load_config("te-paper", {"name": stored.name}), journal)
    assert resumed.search == stored.search
    assert resumed.split == stored.split
    assert resumed.model.secondary == stored.model.secondary


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.window", 32),
        ("model.preliminary.epochs", 6),  # the default, but chosen
        ("model.secondary.wavelet", None),
        ("split.seed", 1),
        ("data.hold", 2),
    ],
)
def test_conflicting_user_setting_is_rejected_before_reading_data(key, value):
    with pytest.raises(wcnn.WcnnError, match=f"differs in {key}"):
        resume_fixture(2, "absent.csv", {key: value})


@pytest.mark.parametrize("change", ["tag", "value", "label"])
def test_study_rejects_changed_recordings(change):
    (recording,) = wcnn.read(FIXTURE_DATA)
    if change == "tag":
        recording.tags[0] = "renamed"
    elif change == "value":
        recording.values[-1, 0] += 1
    else:
        recording.labels[-1] = "another"
    with pytest.raises(wcnn.WcnnError, match="differs in the data"):
        resume_fixture(2, [recording])


def test_dataset_object_resumes_study_of_same_recordings():
    dataset = wcnn.load_corpus(wcnn.load_config(), FIXTURE_DATA)
    assert resume_fixture(2, dataset).study.user_attrs["wcnn"]["data"]["recordings"]


def test_study_of_newer_format_is_rejected():
    journal = (FIXTURES / "study-format-2.journal").read_text()
    Path("study-format-2.journal").write_text(journal.replace('"format":2', '"format":4'))
    with pytest.raises(wcnn.WcnnError, match="has format 4"):
        resume_fixture(2)


def test_non_journal_file_is_rejected_and_unchanged():
    Path("notes").write_text("mine")
    with pytest.raises(wcnn.WcnnError, match="not a study"):
        open_storage("notes")
    assert Path("notes").read_text() == "mine"


def test_search_builds_same_dataset_as_training(plant):
    """The search reads the data itself, for its digest. Events and exclusions must still apply once."""
    frames = [plant.make_run("leak", seed).drop(columns="label") for seed in range(5)]
    Path("events.csv").write_text("start,end,label\n2026-03-13 03:20,2026-03-13 09:00,leak\n")
    settings = {"data.events": "events.csv", "data.exclude": [["2026-03-13 00:00", "2026-03-13 00:10"]]}
    config = wcnn.load_config(FIXTURES / "study-format-2.yaml", settings)
    record = wcnn.search(config, frames, trials=1).study.user_attrs["wcnn"]
    assert record["data"]["corpus"] == wcnn.load_corpus(config, frames).digest()
    assert len(wcnn.search(config, frames, trials=1).table) == 1
