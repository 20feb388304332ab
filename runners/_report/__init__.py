"""From saved results to tables, plots and comparisons. Nothing here imports torch."""
