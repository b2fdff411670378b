"""Show how runs that share a noise seed inflate a split by run, with the WCNN paper's DBN on simulated TE.

    python scripts/shared_noise.py [own] [shared]

In both parts the ten runs of a class differ in their set point, and two of them are the test data.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from benchmarking import QUIET, create_parser, describe_hardware, format_mean, print_table
from paper_tables import CascadeTrial

import wcnn
from wcnn.config.presets import parse_settings
from wcnn.plants import te
from wcnn.plants.simulation import get_or_simulate_runs

DBN_SETTINGS = {"model.rival": "dbn", "model.preliminary.cpu_epochs": 100}
COLUMNS = ("normal", "idv3", "idv9", "idv15", "idv16")
TEST_STRIDE = 10


def simulate_with_class_seed(simulate, fault, load, _rng):
    return simulate(fault, load, np.random.default_rng(fault))


OWN_NOISE_PLANT = te.plant()
PLANTS = {
    "own": OWN_NOISE_PLANT,
    "shared": replace(
        OWN_NOISE_PLANT,
        name="te-shared-noise",
        simulate=partial(simulate_with_class_seed, OWN_NOISE_PLANT.simulate),
    ),
}


def main():
    args = create_parser(__doc__, PLANTS, seed_count=1).parse_args()
    settings = QUIET | DBN_SETTINGS | parse_settings(args.set)
    rows = []
    for name in args.parts or PLANTS:
        data = get_or_simulate_runs(PLANTS[name])
        comparison = wcnn.compare("te-paper", data, args.seeds, settings, trial=CascadeTrial(TEST_STRIDE))
        rates = [run["fdr"] for run in comparison.runs["te-paper"]]
        mean = format_mean([np.mean(list(by_class.values())) for by_class in rates])
        rows.append([name, mean, *(format_mean([by_class[key] for by_class in rates], 0) for key in COLUMNS)])
    print(f"Simulated data, {args.seeds} seed(s). {describe_hardware()}.")
    print_table("The DBN's window FDR, %", ["Noise seed of a class's runs", "Mean", *COLUMNS], rows)


if __name__ == "__main__":
    main()
