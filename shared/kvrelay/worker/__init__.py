"""A worker's process around its engine: start-up, the step loop, sockets and metrics."""
