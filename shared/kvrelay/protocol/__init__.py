"""What the services say to each other, and the sockets that carry it."""
