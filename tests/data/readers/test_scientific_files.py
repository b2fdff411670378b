"""MATLAB, R and LabVIEW files."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import rdata
from scipy.io import savemat

import wcnn
from wcnn import WcnnError
from wcnn.config import DataConfig

VALUES = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32).astype(float)
NUMBERED = ["column_1", "column_2", "column_3"]


@pytest.mark.parametrize(
    ("variables", "tags", "run_count"),
    [
        ({"X": VALUES}, NUMBERED, 1),
        ({"X": VALUES.T, "rate": 5, "who": "me"}, NUMBERED, 1),
        ({"run1": VALUES, "run2": VALUES}, NUMBERED, 2),
        ({"train": VALUES, "test": VALUES[:20], "fault": np.zeros(20)}, NUMBERED, 2),
        (
            {"rig": {"time": np.arange(30) * 2, "a": VALUES[:, 0], "b": VALUES[:, 1], "c": VALUES[:, 2]}},
            list("abc"),
            1,
        ),
        ({"tout": np.arange(30) / 20, "X": VALUES}, NUMBERED, 1),
    ],
)
def test_matlab_variables_become_runs_or_columns(variables, tags, run_count):
    savemat("a.mat", variables)
    recordings = wcnn.read("a.mat")
    assert [recording.tags for recording in recordings] == [tags] * run_count
    np.testing.assert_array_equal(recordings[0].values, VALUES)


def test_matlab_matrices_are_concatenated_or_selected_by_sheet():
    savemat("a.mat", {"xmeas": VALUES, "xmv": VALUES[:, :2], "gains": [1.0, 2.0]})
    (recording,) = wcnn.read("a.mat")
    assert recording.tags == ["xmeas_1", "xmeas_2", "xmeas_3", "xmv_1", "xmv_2"]
    assert recording.notes["variables that are not read: gains"] == 1
    assert wcnn.read("a.mat", DataConfig(sheet="xmv"))[0].values.shape == (30, 2)
    with pytest.raises(WcnnError, match=r"only the variables xmeas, xmv, gains\. Correct data\.sheet"):
        wcnn.read("a.mat", DataConfig(sheet="simout"))


def test_matlab_version_7_3_is_read():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file.create_dataset("X", data=VALUES.T).attrs["MATLAB_class"] = np.bytes_("double")
    with Path("a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    np.testing.assert_array_equal(wcnn.read("a.mat")[0].values, VALUES)


def test_classic_te_mat_file_is_labeled():
    savemat("d02_te.mat", {"d02_te": np.random.default_rng(0).normal(size=(200, 52))})
    (run,) = wcnn.read("d02_te.mat")
    assert (run.tags[-1], run.period, int((run.labels == "idv2").sum())) == ("xmv_11", 180, 40)


def test_rieth_rdata_is_split_into_runs():
    keys = {
        "faultNumber": 4.0,
        "simulationRun": np.repeat([1.0, 2.0], 200),
        "sample": np.tile(np.arange(1, 201), 2),
    }
    frame = pd.DataFrame(keys).assign(xmeas_1=np.random.default_rng(0).random(400))
    rdata.write_rda("TEP_Faulty_Testing.RData", {"faulty_testing": frame})
    runs = wcnn.read(".")
    assert [(run.tags, run.is_test, int((run.labels == "idv4").sum())) for run in runs] == [
        (["xmeas_1"], True, 40)
    ] * 2
    np.testing.assert_array_equal(runs[1].values[:, 0], frame["xmeas_1"][200:])


POSIXCT_TIMES = pd.date_range("2026-03-13", periods=30, freq="min", tz="UTC", unit="s")


@pytest.mark.parametrize(
    ("numbers", "attributes", "expected"),
    [
        (POSIXCT_TIMES.asi8, {"class": ["POSIXct", "POSIXt"]}, POSIXCT_TIMES),
        (20_525 + np.arange(30), {"class": ["Date"]}, pd.date_range("2026-03-13", periods=30)),
        (np.arange(30), {"class": ["difftime"], "units": ["mins"]}, 60 * np.arange(30)),
    ],
)
def test_rds_table_keeps_time_class(numbers, attributes, expected):
    frame = pd.DataFrame(VALUES, columns=list("abc")).assign(at=numbers.astype(float))
    content = rdata.conversion.convert_python_to_r_data(frame)
    column = content.object.value[-1]
    converter = rdata.conversion.ConverterFromPythonToR()
    column.attributes = converter.convert_to_r_attributes(
        {key: np.array(value) for key, value in attributes.items()}
    )
    column.info.attributes = column.info.object = True
    rdata.unparser.unparse_file("a.rds", content)
    (recording,) = wcnn.read("a.rds")
    assert list(recording.time) == list(expected)
    np.testing.assert_array_equal(recording.values, VALUES)


def make_lvm_file(starts, x_columns="No", decimal="."):
    lines = [
        "LabVIEW Measurement\t",
        "Separator\tTab",
        f"Decimal_Separator\t{decimal}",
        f"X_Columns\t{x_columns}",
    ]
    lines.append("***End_of_Header***\t")
    for n, (start, values) in enumerate(zip(starts, np.split(VALUES[:, :2], len(starts)))):
        block = [
            "\t",
            "Channels\t2\t\t",
            "Y_Unit_Label\t°C\tm\t",
            f"X0\t{start:.1f}\t{start:.1f}\t",
            "Delta_X\t0.5\t0.5\t",
        ]
        block += ["Date\t2026/03/13\t2026/03/13\t", f"Time\t08:00:0{7.5 * n}\t08:00:0{7.5 * n}\t"]
        block += ["***End_of_Header***\t\t\t", "X_Value\tFlow\tHead\tComment"]
        block += [
            f"{'' if x_columns == 'No' else start + i / 2}\t{a}\t{b}" for i, (a, b) in enumerate(values)
        ]
        lines += [line.replace(".", decimal) for line in block]
    return ("\r\n".join(lines) + "\r\n").encode("cp1252")


@pytest.mark.parametrize(
    "content",
    [
        make_lvm_file([0]),
        make_lvm_file([0], "One", ","),
        make_lvm_file([0, 7.5]),
        make_lvm_file([0, 0], "One"),
    ],
)
@pytest.mark.parametrize("ending", [b"\r\n", b"  \r\n", b"\r\n\r\n"])
def test_labview_segments_are_joined(content, ending):
    head, columns, rows = content.rpartition(b"Comment\r\n")
    Path("a.lvm").write_bytes(head + columns + rows.replace(b"\r\n", ending))
    (recording,) = wcnn.read("a.lvm")
    assert (recording.period, recording.units) == (0.5, {"Flow": "°C", "Head": "m"})
    assert set(recording.steps()) == {1}
    np.testing.assert_array_equal(recording.values, VALUES[:, :2])
    assert [file.name for file in Path().iterdir()] == ["a.lvm"]


def test_labview_file_is_recognized_under_any_suffix():
    Path("a.txt").write_bytes(make_lvm_file([0, 7.5]))
    (recording,) = wcnn.read(".")
    assert (recording.tags, recording.period, len(recording)) == (["Flow", "Head"], 0.5, 30)


@pytest.mark.parametrize("name", ["a.mat", "a.RData"])
def test_corrupted_file_raises_read_error(name):
    Path(name).write_bytes(b"not what its name says" * 20)
    with pytest.raises(WcnnError, match=f"{name}: it cannot be read"):
        wcnn.read(name)


def test_scipy_crash_raises_error_and_next_file_is_read():
    savemat("good.mat", {"x": VALUES}, do_compression=False)
    content = bytearray(Path("good.mat").read_bytes())
    content[176] = 200  # the type of the matrix's numbers
    Path("bad.mat").write_bytes(content)
    with pytest.raises(WcnnError, match="Export it again"):
        wcnn.read("bad.mat")
    np.testing.assert_array_equal(wcnn.read("good.mat")[0].values, VALUES)
