"""A file for each family of models. `registry` finds the one that a checkpoint needs."""
