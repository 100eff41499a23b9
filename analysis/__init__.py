"""Run folder -> budgets -> comparisons, findings, predictions -> reports."""
