"""Datasets built from the resources."""

from shmres.datasets.cached import CachedDataset

__all__ = ["CachedDataset"]
