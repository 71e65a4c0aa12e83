"""The backends for LiteRT, and for LiteRT on microcontrollers."""
