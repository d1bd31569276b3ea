"""The engines that `bench` and `tune` load, one after another."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from greenroom.experts.profile import load_profile, save_profile
from greenroom.generation.engine import Engine
from greenroom.generation.loading import OpenedModel
from greenroom.progress import Progress, silent
from greenroom.settings import Settings


@contextmanager
def timed_engine(opened: OpenedModel, settings: Settings, progress: Progress = silent) -> Iterator[Engine]:
    """What its cache learns is not kept: the next timing would profit from it, and the user's chats would not."""
    gc.collect()  # it needs the memory of the one before
    model, profile = opened.model, load_profile(opened.model)
    try:
        with Engine(opened.file, settings, progress) as engine:
            yield engine
    finally:
        save_profile(model, np.zeros(model.expert_count, np.float32) if profile is None else profile)
