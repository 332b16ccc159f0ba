"""Rewrites a client's JSON Schema into the part of that language which llguidance enforces.

A strict schema may be narrowed, so that all output is valid, or else is refused. Any other may be
widened, so that all that is valid stays possible, and is never refused.
"""
