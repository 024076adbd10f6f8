"""The number formats of the register tile besides floats: how each packs weights, encodes rows and multiplies."""
