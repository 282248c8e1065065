"""The tables and figures of one experiment."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from vegseg._utils import text_formats
from vegseg._utils.files import PathLike, check_destination, to_path, write_atomically, write_text
from vegseg.experiments.results import Results
from vegseg.experiments.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Study:
    """The output of a predefined experiment. Its text and HTML representations are those of its tables.

    Attributes:
        results: The benchmark results, for additional tables and comparisons.
        tables: The tables by name, such as ``"table_5"``.
        figures: Matplotlib figures by name.
    """

    results: Results
    tables: dict[str, Table]
    figures: dict[str, Figure] = field(default_factory=dict)

    def save(self, destination: PathLike, *, overwrite: bool = False) -> Path:
        """Write each table as CSV and LaTeX, each figure as PNG, ``runs.csv`` and ``report.md``.

        Args:
            destination: The output directory.
            overwrite: Replace existing files.
        """
        output_directory = to_path(destination)
        texts = {"runs.csv": text_formats.to_csv(self.results.runs)}
        for name, table in self.tables.items():
            texts |= {f"{name}.csv": table.to_csv(), f"{name}.tex": table.to_latex()}
        image_links = [f"![{name}]({name}.png)\n" for name in self.figures]
        texts["report.md"] = "\n".join([*(table.to_markdown() for table in self.tables.values()), *image_links])
        for name in (*texts, *(f"{name}.png" for name in self.figures)):
            check_destination(output_directory / name, overwrite=overwrite)
        for name, text in texts.items():
            encoding = text_formats.select_csv_encoding(text) if name.endswith(".csv") else "utf-8"
            write_text(output_directory / name, text, overwrite=True, encoding=encoding)
        for name, figure in self.figures.items():
            with write_atomically(output_directory / f"{name}.png") as temporary_path:
                figure.savefig(temporary_path)
        return output_directory

    def kept_in(self, run_dir: PathLike | None) -> Self:
        """Save the study to ``run_dir/report``, replacing existing files, and return it.

        Args:
            run_dir: The benchmark's directory. If None, nothing is written.
        """
        if run_dir is not None:
            self.save(to_path(run_dir) / "report", overwrite=True)
        return self

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.tables.values())

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.tables.values()))
