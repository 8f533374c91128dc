"""Compile a model without one technique at a time, to measure what each gives."""

from collections.abc import Iterator
from dataclasses import replace

from stepwell.driver import compilation
from stepwell.driver.workers.lowering import Settings
from stepwell.errors import InputError
from stepwell.frontends.model import Model
from stepwell.runtime.saved import Saved

TECHNIQUES = ("fusion", "layout", "tiling", "vectorization")


def ablations(model: Model, settings: Settings) -> Iterator[tuple[str, Saved]]:
    compilation.require_untuned(model, settings)
    if settings.schedules:
        raise InputError("--ablate does not go with --schedules: without a technique a model has other kernels")
    if not settings.opt_level:
        raise InputError("--ablate does not go with --opt-level 0, which uses none of the techniques")
    for name in TECHNIQUES:
        yield name, compilation.compile_model(model, replace(settings, without=name))
