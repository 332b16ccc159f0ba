"""What the launcher works out before any worker starts. It imports no torch."""
