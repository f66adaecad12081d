"""How good default fits are, on real tables and on laws whose truth is known."""
