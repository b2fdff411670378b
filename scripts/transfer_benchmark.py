"""Transfer between the simulated Tennessee Eastman plant's modes 1 and 3. See docs/transfer.md."""

import sys
from pathlib import Path

import torch
from benchmarking import QUIET, create_parser, describe_hardware, format_mean, print_table
from lightning import Trainer

import wcnn
from wcnn.config.presets import parse_settings
from wcnn.plants.simulation import get_or_simulate_runs
from wcnn.training import Fitter, PlantDataModule, PreliminaryModule
from wcnn.training.cross_validation import apply_cross_validation_defaults
from wcnn.training.input_spec import InputSpec
from wcnn.training.source_model import SourceModel
from wcnn.training.trainer.factory import silence_lightning

PRESETS = {"1": "te-mode1", "3": "te"}  # by mode
DIRECTIONS = ("1-3", "3-1")
SETTINGS = QUIET | {"model.hard": []}  # one stage
TRAINING_FILES = "*_05.parquet"  # each class's training run at the set point nearest the nominal one
TRANSFER_METHODS = {
    "Zero-shot": {"model.freeze": "*"},
    "Zero-shot, rescaled": {"model.freeze": "*", "model.rescale": True},
    "Fine-tuned": {},
    "Fine-tuned, rescaled": {"model.rescale": True},
}


def get_or_train_source(mode, directory, settings):
    """Return the network of the preset of `mode`, without the detector and the export of `wcnn train`."""
    path = directory / f"{PRESETS[mode]}.pt"
    if not path.exists():
        data = PlantDataModule(PRESETS[mode], settings=settings)
        cascade, _ = Fitter().cascade(data)
        directory.mkdir(parents=True, exist_ok=True)
        torch.save([data.get_input_spec().to_dict(), cascade.state_dict()], path)
    spec, state = torch.load(path)
    return SourceModel(InputSpec.from_dict(spec), {name: tensor.numpy() for name, tensor in state.items()})


def load_dataset(config):
    """Return one training run of each class and the preset's test split, as `wcnn train` prepares them."""
    directory = Path(config.data.path or get_or_simulate_runs(config.data.simulate))
    patterns = [TRAINING_FILES, *config.split.test_files]
    files = sorted(file for pattern in patterns for file in directory.glob(pattern))
    return wcnn.load_corpus(config, files, folds=True)


def measure_method(config, dataset, source):
    """Train the final network of a cross-validated `wcnn train`. Return its fault FDR and normal recall."""
    data = PlantDataModule(apply_cross_validation_defaults(config, dataset), dataset)
    data.source = source  # as `model.init_from` sets it
    module = PreliminaryModule.for_data(data)
    module.network = Fitter(validates=False).stage(data)
    with silence_lightning():
        (metrics,) = Trainer(devices=1, logger=False, enable_progress_bar=False).test(
            module, data, verbose=False
        )
    normal_recall, *recalls = (metrics[f"preliminary_test_fdr/{name}"] for name in module.classes)
    return sum(recalls) / len(recalls), normal_recall


def measure_direction(direction, directory, seed_count, settings):
    """Yield a table row for each method."""
    source_mode, target_mode = direction.split("-")
    trained_source = get_or_train_source(source_mode, directory, settings)
    few_runs = {"split.validation_files": [], "split.cross_validate": True}
    for source, methods in ((trained_source, TRANSFER_METHODS), (None, {"Trained on that run alone": {}})):
        config = wcnn.load_config(PRESETS[target_mode], settings | few_runs)
        config = source.apply_settings(config) if source else config
        dataset = load_dataset(config)
        for method, changes in methods.items():
            configs = [config.updated(changes | {"seed": seed}) for seed in range(seed_count)]
            results = [measure_method(seed_config, dataset, source) for seed_config in configs]
            row = [f"{source_mode} to {target_mode}", method, *map(format_mean, zip(*results))]
            print(*row, sep=", ", file=sys.stderr, flush=True)
            yield row


def main():
    parser = create_parser(__doc__, DIRECTIONS, seed_count=1)
    parser.add_argument(
        "--models", type=Path, default=Path("models/transfer"), help="caches the source networks"
    )
    arguments = parser.parse_args()
    settings = SETTINGS | parse_settings(arguments.set)
    rows = [
        row
        for direction in arguments.parts or DIRECTIONS
        for row in measure_direction(direction, arguments.models, arguments.seeds, settings)
    ]
    header = ["Modes", "Method", "Mean fault FDR (%)", "Normal recall (%)"]
    print_table(f"Simulated TE, test split; {describe_hardware()}", header, rows)


if __name__ == "__main__":
    main()
