"""`kvrelay bench`: load for any OpenAI-compatible server, and timings of the kernels."""
