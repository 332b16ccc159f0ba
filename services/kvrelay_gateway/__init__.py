"""The gateway: speaks HTTP, holds the waiting queue, and turns tokens into text."""
