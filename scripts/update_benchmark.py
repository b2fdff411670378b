"""Benchmark `wcnn update` after a transmitter's recalibration, and after a lasting change of a real well.

    WCNN_DATA=path/to/data python scripts/update_benchmark.py [water] [days] [tags] [tasks] [classic] [well]

From some row of a task's first test recording on, an offset is added to one tag. The detector is updated on
the next three days (or on half of the recording, if that is less), with `assume_normal` and no labels. `well`
is updated on its first ten test recordings, with their labels. All later test rows are scored as in
detection_benchmark.py, by monitors that start there.
"""

import logging
import time
from functools import cache, partial

from benchmarking import (
    CLASSIC_FAULTS,
    QUIET,
    create_parser,
    describe_hardware,
    get_data_directory,
    print_table,
    read_folds,
)
from detection_benchmark import DetectionAccumulator

import wcnn

ROWS_PER_DAY = 1440  # in the task `water`
UPDATE_ROWS = 3 * ROWS_PER_DAY
OFFSET_STDS = 7.5  # The default offset, in standard deviations. It matches 0.3 on the pH tag.
DRIFT_ROWS = 5000  # on which the fraction of `drifted` is counted
WELL_RECORDINGS = 10
HEADER = ["Case", "Model", "Faults caught", "In alarm, %", "False alarms", "Drifted, %", "CPU, s"]


def read_classic_fold():
    def read_frame(name):
        (recording,) = wcnn.read(get_data_directory("te_braatz") / name)
        return recording.to_frame()

    faults = [read_frame(f"d{fault:02d}_te.dat") for fault in CLASSIC_FAULTS]
    return {"train": [read_frame("d00.dat")], "test": [read_frame("d00_te.dat"), *faults], "faulty": []}


@cache
def train_task(task):
    fold = read_classic_fold() if task == "classic" else next(read_folds(get_data_directory("plants") / task))
    return fold, wcnn.train("detector", fold["train"], QUIET)


def select_rows_after(fold, stop):
    """Return the test rows after the first recording's row `stop`. Tasks repeat it for each faulty copy."""
    starts = [stop if frame.equals(fold["test"][0]) else 0 for frame in fold["test"]]
    return {
        split: [frame[start:].reset_index(drop=True) for frame, start in zip(fold[split], starts)]
        for split in ("test", "faulty")
    }


def add_offset(frames, tag, offset):
    return [frame.assign(**{tag: frame[tag] + offset}) for frame in frames]


def score_model(model, fold):
    accumulator = DetectionAccumulator()
    accumulator.add_fold(model, fold, is_continuation=False)
    metrics = accumulator.compute_metrics()
    status = model.predict(fold["test"][0][:DRIFT_ROWS])["status"]
    return [
        f"{sum(accumulator.detected)} of {metrics['events']}",
        f"{metrics['in_alarm']:.2f}",
        f"{metrics['per_10k']:.1f}",
        f"{100 * (status == 'drifted').mean():.0f}",
    ]


def compare_models(name, model, data, fold, assume_normal):
    """Return table rows for the old model, its update on `data`, and a model trained on `data` alone."""
    rows = [[name, "old", *score_model(model, fold), ""]]
    builders = {
        "updated": partial(wcnn.update, model, data, assume_normal=assume_normal),
        "trained anew": partial(wcnn.train, "detector", data, QUIET),
    }
    for caption, build_model in builders.items():
        start_time = time.process_time()
        try:
            new_model = build_model()
        except wcnn.WcnnError as error:
            rows.append(["", caption, str(error), "", "", "", ""])
            continue
        seconds = time.process_time() - start_time
        rows.append(["", caption, *score_model(new_model, fold), f"{seconds:.1f}"])
    return rows


def run_recalibration(task, tag, start, offset=None):
    """Return the table rows of one recalibration. `tag` is a name or an index."""
    fold, model = train_task(task if task == "classic" else f"detection/{task}")
    tag = tag if isinstance(tag, str) else model.tags[tag]
    offset = offset or OFFSET_STDS * float(model.whitening.scale[model.tags.index(tag)])
    stop = start + min(UPDATE_ROWS, len(fold["test"][0]) // 2)
    data = add_offset([fold["test"][0][start:stop].drop(columns="label", errors="ignore")], tag, offset)
    original = select_rows_after(fold, stop)
    shifted = {split: add_offset(frames, tag, offset) for split, frames in original.items()}
    name = f"{task}: {tag} {offset:+.3g} from row {start:,}"
    reference = [name, "old, without the offset", *score_model(model, original), ""]
    return [reference, *compare_models("", model, data, shifted, assume_normal=True)]


def run_well():
    fold, model = train_task("update/well6")
    test_fold = {split: fold[split][WELL_RECORDINGS:] for split in ("test", "faulty")}
    return compare_models("well6", model, fold["test"][:WELL_RECORDINGS], test_fold, assume_normal=False)


RECALIBRATIONS = {
    "water": [("water", "pH", 10 * ROWS_PER_DAY, 0.3)],
    "days": [("water", "pH", day * ROWS_PER_DAY, 0.3) for day in (25, 40)],
    "tags": [("water", "Redox", 30 * ROWS_PER_DAY), ("water", "Cl", 35 * ROWS_PER_DAY)],
    "tasks": [(task, 1, 0) for task in ("gas_turbine", "sru", "well2", "bibmon")],
    "classic": [("classic", tag, 0) for tag in ("xmeas_7", "xmeas_9")],
}
PARTS = [*RECALIBRATIONS, "well"]

if __name__ == "__main__":
    args = create_parser(__doc__, PARTS).parse_args()
    logging.getLogger("wcnn").setLevel(logging.ERROR)
    print(f"{describe_hardware()}. False alarms are counted in 10,000 normal rows.")
    for part in args.parts or PARTS:
        rows = [row for case in RECALIBRATIONS.get(part, []) for row in run_recalibration(*case)]
        print_table(part, HEADER, run_well() if part == "well" else rows)
