"""What does it cost to read the n-gram table from disk?

It writes a random table of 4.3 GB in three layouts, which `--tables` keeps. Cold means that its
pages were evicted from the operating system's cache, as `mincore` verifies; a virtual disk's host
may still cache them. `--part` chooses among three. `gather` times undecoded rows, cold and warm.
Its baselines are "one by one"; "fresh threads", TensorFold's first design; and "bare system calls"
and "a bare take", which keep no books. `layout` times rounds of 64 cold rows, and gives as the
penalty how much longer a decoded token waits for a cold table than for a warm one. There, "seeded"
has the reply's own rows in its cache, and a "plain" table is only mapped. It also reads a sparse
file of the published size. `prefetch` gives the share of a cold prefill that waits for rows after
its first chunk. The `tiny` model is the hard case.
"""
