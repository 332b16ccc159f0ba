"""Tensor parallelism: one worker whose model is spread over several processes, its ranks.

Rank 0 is the worker's own process. It alone schedules, samples and talks to other services. It
starts the other ranks, and tells them each thing that it does to its model or pool, which they then
do to theirs. Pages enter and leave whole, so workers of different sizes can exchange them.
"""
