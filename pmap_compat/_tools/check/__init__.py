"""The source scanner and codemod behind `pmap-compat check`. It never imports user code.

files/      bytes on disk <-> Python text, for modules and notebooks
analysis/   what the names and values in one syntax tree stand for
rules/      one rule per file, with its page
fixing/     the rules' fixes as edits of the text
checker.py  all of the above for one file
installed/  `check --installed`, which alone imports jax
"""
