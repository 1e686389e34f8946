"""Writing the files that llama.cpp runs: a model, and its draft head and tower beside it."""
