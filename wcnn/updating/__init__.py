"""Updating a model from new data. Only retraining the networks or the multi-scale detector imports torch."""

from wcnn.updating.updater import update

__all__ = ["update"]
