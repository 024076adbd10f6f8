"""The driver, memory on the card, and launches."""
