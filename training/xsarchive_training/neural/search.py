"""Greedy search over latent size, bands, trees and depth for the smallest archive that meets an accuracy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from xsarchive_formats.errors import LimitError
from xsarchive_training.neural.settings import TrainSettings

_MAX_TRIALS = 16
_MAX_GROWTH_STEPS = 2


class TrialOutcome(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def is_usable(self) -> bool: ...


T = TypeVar("T", bound=TrialOutcome)


def search_settings(
    initial_settings: TrainSettings, group_count: int, run_trial: Callable[[TrainSettings], T]
) -> T:
    """Increase all settings until an archive is usable, then decrease each while the size decreases.

    Parameters
    ----------
    initial_settings : TrainSettings
        Starting point, with `bands` and `depth` specified.
    group_count : int
        Number of energy groups.
    run_trial : Callable[[TrainSettings], T]
        Trains and validates an archive.

    Returns
    -------
    T
        The smallest usable outcome, or the last outcome if none is usable.
    """
    settings, best, trial_count = initial_settings, run_trial(initial_settings), 1
    while not best.is_usable and trial_count <= _MAX_GROWTH_STEPS:
        try:
            settings = _increase_settings(settings, group_count)
        except LimitError:
            break
        best, trial_count = run_trial(settings), trial_count + 1
    pending_names = ["trees", "latent", "bands", "depth"] if best.is_usable else []
    while pending_names and trial_count < _MAX_TRIALS:
        name = pending_names.pop(0)
        for smaller in _decrease_setting(settings, name):
            outcome, trial_count = run_trial(smaller), trial_count + 1
            if outcome.is_usable and outcome.size < best.size:
                settings, best = smaller, outcome
                pending_names.append(name)
    return best


def _increase_settings(settings: TrainSettings, group_count: int) -> TrainSettings:
    assert settings.bands is not None
    return replace(
        settings,
        latent=2 * settings.latent,
        bands=max(1, min(2 * settings.bands, group_count // 2)),
        trees=settings.trees + 1,
        depth=settings.tree_depth + 1,
    )


def _decrease_setting(settings: TrainSettings, name: str) -> Iterator[TrainSettings]:
    """Yield the settings with `name` decreased by one step, unless it is at its minimum."""
    value = getattr(settings, name)
    lower = {"depth": max(value - 1, 2), "trees": max(value - 1, 1)}.get(name, -(-value // 2))
    if lower < value and not (name == "latent" and settings.model == "djinn"):
        yield replace(settings, **{name: lower})
