"""The bookkeeping of the KV cache: page hashes, the radix tree and allocation. No I/O or torch."""
