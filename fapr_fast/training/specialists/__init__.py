"""How the paper's specialists are trained and calibrated."""
