"""Runs the `features` store in this process, since a worker takes many seconds to import torch."""

import numpy as np

from patchweave.build.job import build_job
from patchweave.config.settings import DatasetSettings, Settings
from patchweave.stores.scratch import Scratch


def features_of(patches, **settings):
    """For each sample of a `patches` dataset, the features of its items, one after the other."""
    store = build_job("", Settings(DatasetSettings(store="features", **settings))).store
    for sample in patches:
        items = [(item.record, item.payload) for item in sample.media]
        made = zip(items, store.encode(items, Scratch("")), strict=True)
        yield np.concatenate([store.values(record, payload).copy() for (record, _), payload in made])
