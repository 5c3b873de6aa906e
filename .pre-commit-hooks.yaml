- id: pmap-compat
  name: pmap-compat check
  description: Find legacy jax.pmap usage. Add `--fix` to args for the safe rewrites.
  entry: pmap-compat check
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
