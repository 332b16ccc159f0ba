"""What kvrelay's services share. Importing this package itself loads no torch."""

from importlib.metadata import version

__version__ = version("kvrelay")
