"""What stands between a socket and a route: connections, keys, and the record of each request."""
