"""Compile a model without one technique at a time, to measure what each gives."""

from collections.abc import Iterator
from dataclasses import replace

from stepwell import driver
from stepwell.frontends.model import Model
from stepwell.runtime.saved import Saved
from stepwell.workers.lowering import Settings

TECHNIQUES = ("fusion", "layout", "tiling", "vectorization")


def ablations(model: Model, settings: Settings) -> Iterator[tuple[str, Saved]]:
    driver.require_untuned(model, settings)
    for name in TECHNIQUES:
        yield name, driver.compile_model(model, replace(settings, without=name))
