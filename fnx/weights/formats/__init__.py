"""The layouts that checkpoints come in: a file or folder for each, and what they share."""
