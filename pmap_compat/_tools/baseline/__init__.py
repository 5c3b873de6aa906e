"""Holds the one module here that pickles name. Baselines are in `compare`."""
