"""The queue of a network source: its order across the spool, and its warnings."""

import random

from wcnn.feeds.source import NetworkSource


class FakeSource(NetworkSource):
    def open(self):
        pass


def take_remaining(source):
    source.close()
    return [item for items in iter(lambda: source.take_items(0), None) for item in items]


def test_queue_keeps_order_for_any_interleaving(monkeypatch):
    monkeypatch.setattr("wcnn.feeds.source._MEMORY_CAPACITY", 20)
    rng = random.Random(0)
    source, put_count, taken = FakeSource(), 0, []
    for _ in range(2000):
        if rng.random() < 0.2:
            taken += source.take_items(0)
        else:
            count = rng.randrange(12)
            source.put_items(range(put_count, put_count + count))
            put_count += count
    assert taken + take_remaining(source) == list(range(put_count))


def test_full_spool_reports_each_lost_value_and_recovers(monkeypatch, caplog):
    monkeypatch.setattr("wcnn.feeds.source._MEMORY_CAPACITY", 1000)
    monkeypatch.setattr("wcnn.feeds.spool._MAX_BYTES", 2**15)
    source = FakeSource()
    for _ in range(2):
        caplog.clear()
        for start in range(0, 20_000, 1000):
            source.put_items(range(start, start + 1000))
        taken = [item for items in iter(lambda: source.take_items(0), []) for item in items]
        assert taken == list(range(20_000 - 1000 * caplog.text.count("1000 values are lost")))
        assert 0 < len(taken) < 20_000


def test_old_queued_value_is_reported_once(monkeypatch, caplog):
    source = FakeSource()
    source.put_items([0])
    assert not caplog.text
    monkeypatch.setattr("wcnn.feeds.source._MAX_LAG", -1)
    source.put_items([1])
    source.put_items([2])
    assert caplog.text.count("behind its feed") == 1
    assert "2 values are queued" in caplog.text
