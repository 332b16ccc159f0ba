"""What kvrelay's services share. Importing this package itself loads no torch."""

__version__ = "0.1.0"
