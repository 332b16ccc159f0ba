"""From the workers' tokens to a reply's events."""
