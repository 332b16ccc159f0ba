"""The prefill role: computes prompts' full pages into its cache, for whoever fetches them."""
