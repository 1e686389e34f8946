"""Text in and out: the tokenizer, the chat template, and a reply's text while it grows."""
