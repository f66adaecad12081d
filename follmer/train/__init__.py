"""Fitting: one loop trains every network, on whichever trainer suits the machine."""
