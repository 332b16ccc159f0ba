"""What a program runs on: a kvrelay server, or any OpenAI-compatible API."""
