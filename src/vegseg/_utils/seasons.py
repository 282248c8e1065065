"""Meteorological seasons and the time steps of a series."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from vegseg.errors import OptionError, check_choice

SEASONS = ("winter", "spring", "summer", "autumn")
STEPS_PER_YEAR = {"monthly": 12, "seasonal": 4, "annual": 1}
DAYS_PER_YEAR = 365.25

TimeStepGroups = Sequence[Sequence[int]]
"""For each output time step, the indices of the input time steps that are averaged."""


def get_season(day: date, *, southern: bool = False) -> str:
    """Return the meteorological season of ``day``. In the northern hemisphere, spring is March to May."""
    return SEASONS[(day.month // 3 + 2 * southern) % 4]


def compute_step_times(cadence: str, years: int) -> tuple[float, ...]:
    """Return the midpoint of each time step, in days from the start of the first year.

    The ``"seasonal"`` cadence uses calendar quarters.
    """
    check_choice("cadence", cadence, STEPS_PER_YEAR)
    steps_per_year = STEPS_PER_YEAR[cadence]
    return tuple(round((step + 0.5) * DAYS_PER_YEAR / steps_per_year, 1) for step in range(steps_per_year * years))


def infer_cadence(times: Sequence[float]) -> tuple[str, int]:
    """Return the cadence and the year count of ``times``. This is the inverse of `compute_step_times`."""
    years = int(times[-1] // DAYS_PER_YEAR) + 1
    return next((name for name, steps in STEPS_PER_YEAR.items() if steps * years == len(times)), "irregular"), years


class TemporalAggregation(NamedTuple):
    """A temporal aggregation: the groups of input time steps, and the midpoints of the output time steps."""

    groups: TimeStepGroups
    times: tuple[float, ...]

    def after(self, previous: TimeStepGroups | None) -> TimeStepGroups:
        """Compose this aggregation with ``previous``, and return groups of indices of the original time steps."""
        return [[i for step in group for i in previous[step]] for group in self.groups] if previous else self.groups


def plan_temporal_aggregation(times: Sequence[float], cadence: str | None, years: int | None) -> TemporalAggregation:
    """Return the aggregation of ``times`` to ``cadence`` that keeps the last ``years`` years."""
    source_cadence, source_years = infer_cadence(times)
    target_years = source_years if years is None else years
    if not isinstance(target_years, int) or not 0 < target_years <= source_years:
        raise OptionError(f"The series has {source_years} year(s), so years= cannot be {years!r}.")
    target_times = compute_step_times(cadence or source_cadence, target_years)
    if not (group_size := target_years * len(times) // source_years // len(target_times)):
        raise OptionError(
            f"The series is {source_cadence}, so it cannot become {cadence}. Recompose it from its files."
        )
    starts = range(len(times) - group_size * len(target_times), len(times), group_size)
    return TemporalAggregation([list(range(start, start + group_size)) for start in starts], target_times)
