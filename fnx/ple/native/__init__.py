"""The gather in C++. The Python one is its reference: rows, counters and errors are equal."""
