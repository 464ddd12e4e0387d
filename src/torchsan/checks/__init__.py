"""The families of checks, one folder each. `families.py` lists them."""
