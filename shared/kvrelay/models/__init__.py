"""Finding a model's files, reading them, and the one decoder that runs every family."""
