"""How the second reader is trained and calibrated."""
