"""Programs in the language, and a logits processor. Each file says how to run it."""
