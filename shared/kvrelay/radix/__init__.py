"""Content-named pages of KV, and the tree that indexes them. No I/O and no torch."""
