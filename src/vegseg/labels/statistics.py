"""The class distribution of a dataset, grouped by region, season or any other column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vegseg.errors import LabelError, check_choice

if TYPE_CHECKING:
    import pandas as pd


def class_statistics(table: pd.DataFrame, *, by: str | Sequence[str] = ("region", "season")) -> pd.DataFrame:
    """Return the patch count, labelled pixel count and class fractions of each group, and a last row ``"all"``.

    `vegseg.plot.class_shares` plots the result.

    Args:
        table: The table of a data module or of a prepared dataset. Rejected patches are excluded.
        by: The column or columns of ``table`` to group by.
    """
    import pandas as pd

    columns = [by] if isinstance(by, str) else list(by)
    for column in columns:
        check_choice("column for by=", column, list(table.columns))
    if "labelled_px" not in table or not table["labelled_px"].any():
        raise LabelError("table has no labelled_px counts. Prepare the dataset with labels=.")
    table = table[(table["labelled_px"] > 0) & ~table.get("rejected", table["labelled_px"] < 0)]
    fraction_columns = [column for column in table if column.endswith("_share")]

    def summarize_group(rows: pd.DataFrame) -> dict[str, float]:
        pixel_counts = rows["labelled_px"]
        return {
            "patches": len(rows),
            "labelled_px": pixel_counts.sum(),
            **(rows[fraction_columns].mul(pixel_counts, axis=0).sum() / pixel_counts.sum()),
        }

    groups = [*table.groupby(columns, dropna=False), (("all",) * len(columns), table)]
    summaries = [dict(zip(columns, key, strict=True)) | summarize_group(rows) for key, rows in groups]
    return pd.DataFrame(summaries).set_index(columns)
