"""The HTTP interface: OpenAI's routes and shapes, and a few of our own."""
