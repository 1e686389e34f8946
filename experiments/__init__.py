"""One script per question: `python -m experiments.NAME --out=DIR [--quick]`."""
