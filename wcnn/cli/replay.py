"""`wcnn replay`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from wcnn import filesystem
from wcnn.cli.options import FeedOption, SetOption, parse_overrides

log = logging.getLogger(__name__)


def replay(
    file: Annotated[Path, typer.Argument(help="A recording with times.")],
    url: Annotated[str, typer.Argument(help="The broker and the topic prefix: mqtt://host/trial.")],
    rate: Annotated[float, typer.Option(help="Samples per second.")] = 10.0,
    model: Annotated[Path | None, typer.Option(help="Read the file as this model does.")] = None,
    feed: FeedOption = None,
    overrides: SetOption = None,
) -> None:
    """Publish a recording to an MQTT broker, to test a monitor without a plant."""
    settings = parse_overrides(overrides)
    filesystem.require_existing_path(file)
    from wcnn import feeds
    from wcnn.loading import load

    trained_model = None if model is None else load(model)
    sample_count = feeds.replay(file, url, rate=rate, model=trained_model, config=feed, settings=settings)
    log.info("Replayed %s samples.", f"{sample_count:,}")
