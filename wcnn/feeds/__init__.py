"""Live data sources for a monitor, and publishing of its readings. See docs/feeds.md."""

from wcnn.data.streaming.long_reader import Value
from wcnn.feeds.mqtt.replay import replay
from wcnn.feeds.watch import Watch

__all__ = ["Value", "Watch", "replay"]
