"""The conditioner and the rows' laws on a GPU. `law_spec.py` defines a law."""
