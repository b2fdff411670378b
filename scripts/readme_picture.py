"""Draw the README's picture: the `detector` preset on the first run of SKAB's water loop.

WCNN_DATA=path/to/data python scripts/readme_picture.py docs/timeline.png
"""

import sys

from benchmarking import QUIET, get_data_directory, read_folds

import wcnn
from wcnn.evaluation import figures

fold = next(read_folds(get_data_directory("plants/detection/skab")))
model = wcnn.train("detector", fold["train"], QUIET)
report = wcnn.evaluate(model, fold["test"])
figures.timeline(report.recordings[0], report.readings[0], model.classes).savefig(sys.argv[1], dpi=100)
