"""The code that the server shares with the SDK."""
