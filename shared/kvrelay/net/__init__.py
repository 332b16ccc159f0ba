"""Addresses, authentication and ZeroMQ sockets."""
