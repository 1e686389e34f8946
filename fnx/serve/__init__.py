"""OpenAI's completions and chat API over one `Batch`. It needs the `serve` extra."""
