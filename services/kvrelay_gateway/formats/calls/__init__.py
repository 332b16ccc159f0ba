"""Tool calls as each family of models writes them, and the one parser that reads them all."""
