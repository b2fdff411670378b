"""An unlabeled fault in the history is excluded, or a diagnostic message names its tag."""

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.data.quality.normal_history import NormalHistory

ROW_COUNT = 3000
TAGS = [f"T{index}" for index in range(8)]


def generate_values(row_count, seed):
    """Return correlated Gaussian tags with a standard deviation of 1."""
    generator = np.random.default_rng(seed)
    common_factor = generator.normal(size=(row_count, 1))
    return 200 + 0.6 * common_factor + 0.8 * generator.normal(size=(row_count, len(TAGS)))


def create_fault_mask(fraction, episode_count, position):
    """Return evenly spaced episodes. `position` 0 puts the first at the start, and 1 the last at the end."""
    phase = np.arange(ROW_COUNT) * episode_count / ROW_COUNT % 1
    start = position * (1 - fraction)
    return (phase >= start) & (phase < start + fraction)


def train_detector(values, settings=None):
    frame = pd.DataFrame(values, columns=TAGS)
    frame["time"] = pd.date_range("2026-01-01", periods=len(frame), freq="min")
    return wcnn.train("detector", frame, {"trainer.figures": False} | (settings or {}))


def get_level_message(model):
    return "".join(message for message in model.summary["findings"] if "another level" in message)


@pytest.mark.parametrize("fraction", [0.1, 0.12, 0.3, 0.45])
@pytest.mark.parametrize("episode_count", [1, 4])
@pytest.mark.parametrize("position", [0, 0.5])
@pytest.mark.parametrize("step", [10, -20, 100])
def test_few_ended_episodes_are_excluded(fraction, episode_count, position, step):
    values = generate_values(ROW_COUNT, 0)
    is_fault = create_fault_mask(fraction, episode_count, position)
    values[is_fault, 3] += step
    values[::97, 3] = np.nan
    history = NormalHistory.from_raw_runs([values])
    assert {(period.kind, period.tag) for period in history.exclusions} == {("upset", 3)}
    assert history.get_valid_values(3).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(16))
def test_step_of_20_alarms_or_message_names_tag(seed):
    generator = np.random.default_rng(seed)
    values = generate_values(ROW_COUNT, seed)
    columns = generator.permutation(len(TAGS))[: generator.choice([1, 1, 2, 4])]
    is_fault = create_fault_mask(generator.uniform(0.1, 0.45), generator.choice([1, 2, 9]), seed % 3 / 2)
    steps = generator.choice([-1, 1], len(columns)) * 10 ** generator.uniform(1, 2, len(columns))
    values[np.ix_(is_fault, columns)] += steps
    model = train_detector(values)
    for column, step in zip(columns, steps):
        live = pd.DataFrame(generate_values(700, seed + 100), columns=TAGS)
        live.loc[300:, TAGS[column]] += 20 * np.sign(step)
        has_alarm = model.predict(live)["alarm"][320:].all()
        assert has_alarm or f"{TAGS[column]} (" in get_level_message(model)


def test_trailing_fault_is_reported_until_excluded():
    values = generate_values(ROW_COUNT, 0)
    values[2400:, 3] += 20
    message = get_level_message(train_detector(values))
    assert [tag for tag in TAGS if tag in message] == ["T3"]
    assert "data.exclude" in message
    assert not get_level_message(
        train_detector(values, {"data.exclude": [["2026-01-02 16:00", "2026-01-04"]]})
    )


def test_second_load_is_learned():
    values = generate_values(ROW_COUNT, 0)
    values[create_fault_mask(0.3, 2, 0.5)] += [15, 12, 6, 6, 5, 0, 0, 0]
    assert not NormalHistory.from_raw_runs([values]).exclusions


@pytest.mark.parametrize(("episode_count", "kind"), [(1, "analog"), (2, "analog"), (3, "on/off")])
def test_long_period_near_zero_is_excluded_unless_it_recurs(episode_count, kind):
    values = generate_values(ROW_COUNT, 0)
    values[create_fault_mask(0.35, episode_count, 0.5), 3] /= 100
    history = NormalHistory.from_raw_runs([values])
    assert history.kinds[3] == kind
    assert {period.kind for period in history.exclusions} == ({"upset"} if kind == "analog" else set())


@pytest.mark.parametrize("seed", range(3))
def test_nonstationary_plant_has_no_level_message(make_case, seed):
    assert not get_level_message(make_case(seed, is_nonstationary=True).train_model())
