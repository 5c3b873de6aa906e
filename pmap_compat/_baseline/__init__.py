"""Holds the one module that pickles made under an earlier `pmap-compat record` name."""
