"""Finds a checkpoint, and reads one rank's part of it into the layouts that the kernels use."""
