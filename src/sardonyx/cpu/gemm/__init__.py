"""Matrix products and convolutions, which all run on one register tile."""
