"""How fast follmer draws, fits and streams."""
