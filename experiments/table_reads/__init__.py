"""What does it cost to read the n-gram table from disk?

It writes a random table of 4.3 GB in three layouts, which `--tables` keeps. Cold means that its
pages were evicted from the operating system's cache, as `mincore` verifies; a virtual disk's host
may still cache them. `--part` chooses among three. `gather` times undecoded rows, beside baselines
in Python; "fresh threads" was TensorFold's first design. `layout` times 64 cold rows, and how much
longer decoding waits for a cold table than for a warm one. `prefetch` gives the share of a cold
prefill that waits for rows after its first chunk. Those two run the `tiny` model, which is the hard
case.
"""
