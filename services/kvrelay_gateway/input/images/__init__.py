"""From the images that a request names to the tiles that workers run."""
