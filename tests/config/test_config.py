import re
from pathlib import Path

import pytest

from wcnn import Config, WcnnError, load_config
from wcnn.config import SplitConfig
from wcnn.config.presets import list_presets, parse_settings


def test_presets_match_manual():
    rows = re.findall(r"^\| (`.*?) \|", read_doc_section("training.md", "Presets and configs"), re.MULTILINE)
    assert {"detector", "plant", "r22", "te"} <= set(list_presets()) <= set(find_code_spans(" ".join(rows)))


@pytest.mark.parametrize("name", list_presets())
def test_preset_loads_and_round_trips_through_json(name):
    config = load_config(name)
    assert config.name == name
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_default_presets_share_model_settings():
    assert load_config("te").model == load_config("r22").model == Config().model
    assert load_config("te").monitor == Config().monitor


def test_file_extends_preset_and_keeps_per_stage_defaults():
    Path("mine.yaml").write_text("base: te\nmodel:\n  secondary: {learning_rate: 1e-3}\nseed: 3")
    config = load_config("mine.yaml", parse_settings(["seed=4", "data.ignore=a", "data.decimal=,"]))
    assert (config.name, config.seed, config.data.simulate) == ("mine", 4, "te")
    assert (config.data.ignore, config.data.decimal) == (["a"], ",")
    assert config.model.secondary == Config().model.secondary.model_copy(update={"learning_rate": 0.001})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.windw": 3}, "Did you mean model.window"),
        ({"epochs": 3}, "Did you mean model.preliminary.epochs"),
        ({"model.preliminary.dropout": 2}, "model.preliminary.dropout cannot be 2"),
        ({"model.preliminary.layers": "Conv(3)-Dense(4)"}, "write a list such as"),
        ({"name": "../up"}, "name cannot be"),
    ],
)
def test_error_names_invalid_setting(settings, message):
    with pytest.raises(WcnnError, match=message):
        load_config(settings=settings)


def test_chosen_returns_user_set_keys():
    assert Config().chosen() == load_config("te-paper").chosen() == set()
    Path("mine.yaml").write_text("base: te\nmodel:\n  window: 50\n  secondary: {wavelet: null}")
    config = load_config("mine.yaml", {"data.classes": {"a*": "leak"}})
    expected = {"model.window", "model.secondary.wavelet", "data.classes"}
    assert config.chosen() == load_config(config).chosen() == expected
    config.split.seed = 4
    assert config.updated({"seed": 1}).chosen() == expected | {"split.seed", "seed"}
    assert Config(model={"window": 50}).chosen() == {"model.window"}


def test_baseline_model_changes_defaults_and_keeps_user_settings():
    chosen = {"model.preliminary.layers": "Conv(4)-FC(8)", "model.preliminary.kernel": [2, 2]}
    single_update = load_config("te-paper", chosen | {"model.rival": "cnn"})
    assert single_update == load_config("te-paper", chosen).updated({"model.rival": "cnn"})
    stage = single_update.updated({"seed": 1}).model.preliminary
    assert (stage.layers, stage.kernel, stage.pool, stage.padding) == ("Conv(4)-FC(8)", (2, 2), (2, 2), [])
    svm = load_config("te-paper", {"model.rival": "svm"})
    assert svm.updated({"model.rival": "dbn"}).model.preliminary.layers == "RBM(512)-RBM(256)"
    for config in (Config(model={"rival": "svm"}), load_config(settings={"model.rival": "svm"})):
        assert (config.model.preliminary.layers, config.model.whiten) == ("SVM", False)
    with pytest.raises(WcnnError, match=r"model.rival=svm .* asks for Conv\(4\)-FC\(8\)"):
        load_config(settings=chosen | {"model.rival": "svm"})


def test_choosing_default_value_changes_neither_equality_nor_dump():
    chosen = load_config("te", {"model.window": 50})
    assert chosen == load_config("te") != load_config("te", {"model.window": 51})
    assert chosen.model_dump_json() == load_config("te").model_dump_json()


DOCS = Path(__file__).parents[2] / "docs"
# Where each section's table is: the page, the heading, and which table under that heading.
TABLES = {
    "data": ("data.md", "Settings", 0),
    "split": ("training.md", "`split`", 0),
    "model": ("training.md", "`model`", 0),
    "model.preliminary": ("training.md", "`model`", 1),
    "model.secondary": ("training.md", "`model`", 1),
    "monitor": ("training.md", "`monitor`", 0),
    "comparator": ("training.md", "`monitor`", 0),
    "trainer": ("training.md", "`trainer`", 0),
    "search": ("search.md", "The space", 0),
}


def read_doc_section(page, heading):
    sections = (DOCS / page).read_text().split("\n## ")
    return next(section for section in sections if section.startswith(heading))


def find_code_spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def find_documented_keys():
    """Return the dotted keys in the first column of each section's table."""
    keys = set()
    for section, (page, heading, table_index) in TABLES.items():
        tables = re.findall(r"^\| Key \|.*\n((?:\|.*\n?)+)", read_doc_section(page, heading), re.MULTILINE)
        for row in tables[table_index].splitlines():
            first_cell, _, other_cells = row.removeprefix("|").partition("|")
            for name in find_code_spans(first_cell):
                # Two sections share one table, whose keys are written in full.
                is_shared = section in ("monitor", "comparator")
                keys.add(name if is_shared else f"{section}.{name}")
                if name == "wavelet":  # Its settings are named in its row.
                    keys.update(
                        f"{section}.wavelet.{wavelet_key}" for wavelet_key in find_code_spans(other_cells)
                    )
    # The settings outside any section have a sentence each.
    introduction = read_doc_section("training.md", "Presets and configs")
    keys.update(re.findall(r"`(\w+)` (?:names|seeds) the", introduction))
    return keys


def find_undocumented_keys(config):
    documented = find_documented_keys()
    return [key for key in config.flat() if key not in documented]


def test_every_setting_is_documented_in_section_table():
    assert find_undocumented_keys(Config()) == []


def test_key_documented_only_in_other_section_is_undocumented():
    class ExtendedSplitConfig(SplitConfig):
        window: int = 1  # a setting of model and of comparator
        unknown_key: int = 1

    class ExtendedConfig(Config):
        split: ExtendedSplitConfig = ExtendedSplitConfig()

    assert find_undocumented_keys(ExtendedConfig()) == ["split.window", "split.unknown_key"]
