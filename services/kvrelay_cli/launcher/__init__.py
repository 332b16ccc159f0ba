"""What `kvrelay serve` and the role commands do to start and watch their processes."""
