"""Output of greenness results as tables, plots and an HTML report."""
