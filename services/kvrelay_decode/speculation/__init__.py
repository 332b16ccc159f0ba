"""Speculative decoding: guesses at a generation's next tokens, which one step then checks.

The step samples each position exactly as it would have, with the same noise, and a draft token is
accepted only if it is that sample. So drafts change the speed, and never the output.
"""
