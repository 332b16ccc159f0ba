"""Quantized weights: those that a checkpoint stores, and those that are made while loading."""
