"""Memory that the workers on one device share: one copy of the weights, and KV on its way.

A block of memory, on a GPU as on CPU, is a file descriptor, and lives while any process holds or
maps it. The launcher holds them by name, so no worker's death takes a block from another.
"""
