"""Fixtures that extract a manual page's examples and run them, scaled down, among the files they name."""

import importlib.util
import io
import logging
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import typer

import wcnn
from wcnn.cli import app
from wcnn.config import presets
from wcnn.config.dotted_keys import merge_settings

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SHELL_LANGUAGES = ("sh", "bash", "shell")
DATA_LANGUAGES = ("yaml", "csv", "ini", "json", "toml", "text")
SMALL_STAGE = {"steps": 40, "epochs": 2, "batch_size": 32, "validation_windows": 200}
SMALL_PAPER_STAGE = {"steps": 3, "epochs": 1, "batch_size": 8, "validation_windows": 8}
# The synthetic plant's faults, under the names that the presets list as hard.
SYNTHETIC_FAULTS = {
    "r22": {"case1": "leak", "case2": "noise", "case3": "heat"},
    "te": {"idv3": "leak", "idv9": "noise", "idv15": "ghost", "idv16": "heat"},
}

_spec = importlib.util.spec_from_file_location("feed_fixtures", ROOT / "tests" / "feeds" / "conftest.py")
feed_fixtures = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(feed_fixtures)
broker = feed_fixtures.broker
start_monitor = feed_fixtures.start_monitor


def find_blocks(text):
    """Return the language and content of each fenced block."""
    matches = re.findall(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(content)) for language, content in matches]


def find_examples(text):
    """Return each Python block and shell command. A block in an unknown language is an example too."""
    result = []
    for language, content in find_blocks(text):
        if language in SHELL_LANGUAGES:
            lines = [re.sub(r"(^|\s+)#.*", "", line) for line in content.replace("\\\n", " ").splitlines()]
            result += [part.strip() for line in lines for part in line.split("&&") if part.strip()]
        elif language not in DATA_LANGUAGES:
            result.append(content)
    return result


class Page:
    """A page's examples. Each `run_*` method removes and runs the first one that contains `substring`."""

    def __init__(self, text, request):
        self.text = text
        self.remaining = find_examples(text)
        self.get_fixture = request.getfixturevalue
        self.namespace = {"wcnn": wcnn, "__name__": "__main__"}
        self.broker = None

    def pop_example(self, substring, replacements=None):
        """Remove and return an example, with `replacements` applied and the test's broker in its URLs."""
        matches = [example for example in self.remaining if substring in example]
        assert matches, f"No remaining example contains {substring!r}."
        example = matches[0]
        self.remaining.remove(example)
        for old, new in (replacements or {}).items():
            assert old in example
            example = example.replace(old, new)
        if self.broker:
            example = re.sub(r"mqtt://(broker|localhost)\b", self.broker.url, example)
        return example

    def _pop_runnable(self, substring, replacements):
        example = self.pop_example(substring, replacements)
        assert not re.search(r"://(?!127\.0\.0\.1:)", example), (
            "A test may connect only to its own loopback servers."
        )
        return example

    def get_block(self, language, substring):
        return next(text for kind, text in find_blocks(self.text) if kind == language and substring in text)

    def run_wcnn(self, substring, replacements=None, stdin=b""):
        """Run a `wcnn` command, or the last command of a pipeline, and return its stdout."""
        command = self._pop_runnable(substring, replacements).rpartition("| ")[2]
        result = self.get_fixture("cli")(*shlex.split(command)[1:], stdin=stdin)
        assert result.code == 0, (command, result.err)
        return result.out

    def run_shell(self, substring, replacements=None):
        """Run a shell command, and return its stdout."""
        command = self._pop_runnable(substring, replacements)
        shell_command = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"; {command}'
        return subprocess.run(
            ["bash", "-c", shell_command], capture_output=True, text=True, check=True
        ).stdout

    def run_python(self, substring, replacements=None):
        """Run a Python block in the page's namespace, and return its stdout."""
        with redirect_stdout(io.StringIO()) as stdout:
            exec(self._pop_runnable(substring, replacements), self.namespace)
        return stdout.getvalue()

    def start_broker(self):
        self.broker = self.get_fixture("broker").start()

    def run_live_monitor(self, substring, replay):
        """Run `wcnn monitor` on the broker while `replay()` publishes, and return its readings."""
        monitor = self.get_fixture("start_monitor")(
            *shlex.split(self._pop_runnable(substring, None).removesuffix("&"))[2:]
        )
        feed_fixtures.wait_until(lambda: "Connected" in monitor.log or monitor.process.poll() is not None)
        assert monitor.process.poll() is None, monitor.log
        readings = monitor.read_readings(replay())
        monitor.process.terminate()
        assert monitor.process.wait(feed_fixtures.TIMEOUT) == 0
        return readings

    def skip_examples(self, *substrings, reason):
        """Remove examples that no test can run. The options of a `wcnn` command must still parse."""
        for substring in substrings:
            program, *arguments = shlex.split(self.pop_example(substring))
            if program == "wcnn":
                command = typer.main.get_command(app).commands[arguments[0]]
                command.make_context(arguments[0], arguments[1:])
        logging.getLogger(__name__).info("Not run, because %s: %s", reason, substrings)


def patch_small_presets(monkeypatch, synthetic_plants):
    """Make the presets train briefly, on the directories in `synthetic_plants` and not on simulations."""
    read = presets._read_yaml

    def read_small_preset(source):
        tree = read(source)
        if source not in presets.list_presets():
            return tree
        stage = SMALL_PAPER_STAGE if source.endswith("-paper") else SMALL_STAGE
        small = {
            "model": {"preliminary": stage, "secondary": stage},
            "split": {"cross_validate": False},
            "trainer": {"accelerator": "cpu", "figures": False, "progress": False},
        }
        if source in synthetic_plants:
            small["data"] = {"path": str(synthetic_plants[source])}
        return merge_settings(tree, small)

    monkeypatch.setattr(presets, "_read_yaml", read_small_preset)


@pytest.fixture(scope="session")
def synthetic_plants(plant, tmp_path_factory):
    directories = {preset: tmp_path_factory.mktemp(preset) for preset in SYNTHETIC_FAULTS}
    for preset, faults in SYNTHETIC_FAULTS.items():
        for name, fault in {"normal": "normal", **faults}.items():
            for seed in range(5):
                frame = plant.make_run(fault, seed, rows=350, onset=150).replace({"label": {fault: name}})
                frame.to_parquet(directories[preset] / f"{name}-{seed}.parquet")
    return directories


@pytest.fixture(scope="session")
def export_run(plant):
    """A function that writes a run as a CSV with the two tags of the manual's plant."""

    def write_csv(frame, path):
        Path(path).parent.mkdir(exist_ok=True)
        frame = frame.assign(**{"TI-101": frame["TI-2"], "PI-102": frame["LI-4"] / 38})
        frame.drop(columns=plant.tags).to_csv(path, index=False)

    return write_csv


@pytest.fixture(scope="session")
def example_directory(plant, export_run, tmp_path_factory):
    """`history/` has leaks, `normal/` has none, and `today.csv` leaks from row 200. `reactor` is a model."""
    directory = tmp_path_factory.mktemp("site")
    for index, frame in enumerate(plant.make_history()[:10]):
        export_run(frame, directory / "history" / f"{index}.csv")
    export_run(plant.make_run(rows=3000), directory / "normal" / "january.csv")
    export_run(plant.make_run("leak", 50, rows=300), directory / "today.csv")
    settings = plant.settings | {"model.hard": [], "trainer.logs": str(directory / "lightning_logs")}
    wcnn.train("plant", directory / "history", settings).save(directory / "reactor")
    return directory


def pytest_generate_tests(metafunc):
    if "page_name" in metafunc.fixturenames:
        metafunc.parametrize("page_name", PAGES)


@pytest.fixture
def open_page(request):
    return lambda text: Page(text, request)


@pytest.fixture
def page(page_name, open_page, example_directory, synthetic_plants, monkeypatch):
    shutil.copytree(example_directory, ".", dirs_exist_ok=True)
    patch_small_presets(monkeypatch, synthetic_plants)
    return open_page(PAGES[page_name].read_text())
