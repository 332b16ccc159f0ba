"""A model's text: its tokenizer, its chat template, and how it writes thoughts and tool calls."""
