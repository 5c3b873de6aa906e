- id: pmap-compat
  name: pmap-compat check
  description: Find legacy jax.pmap usage. Add `--fix` to args for the safe rewrites.
  entry: pmap-compat check
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
- id: pmap-compat-light
  name: pmap-compat check
  description: The same check with nothing installed, for pre-commit.ci. It needs python3 >= 3.10.
  entry: .pre-commit-light.py
  language: script
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
