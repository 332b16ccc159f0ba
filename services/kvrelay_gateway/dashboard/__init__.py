"""The page at `/`, and the feed that it draws."""
