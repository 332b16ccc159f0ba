"""`kvrelay check`: tests that this machine can serve, with no download."""
