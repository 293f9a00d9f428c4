"""Messages to tokens, and tokens to events."""
