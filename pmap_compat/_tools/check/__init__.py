"""The rules and fixes behind `pmap-compat check`. It never imports the code that it checks.

analysis/   what one syntax tree does with JAX
rules/      one rule per file, with its page
fixing/     the rules' fixes as edits of the text
checker.py  all of the above for one file
installed/  `check --installed`, which alone imports jax
"""
