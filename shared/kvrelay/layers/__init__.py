"""The parts that models are built from. Each loads its own weights, and computes with the kernels.

The launcher and the gateway import every model to read its config, and must not import torch. So
layers and models name torch only in annotations, or import it inside a function.
"""
