"""Keeps the garbage collector away from what a service loads at its start, and keeps for life."""

import gc


def begin_loading() -> None:
    """Collections take a quarter of the time of importing torch and transformers."""
    gc.disable()


def end_loading() -> None:
    """Or each full collection would walk all of both, and stall streams."""
    gc.freeze()
    gc.enable()
