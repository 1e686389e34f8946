"""How a table's rows are stored: their codecs, their places in a checkpoint, and packed files."""
