"""The decode role: the one place where tokens are sampled."""
