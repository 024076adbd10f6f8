"""How the commands read models and inputs, and write results."""
