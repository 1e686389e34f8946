"""One module per question: `python -m experiments.NAME --out=DIR [--quick]`."""
