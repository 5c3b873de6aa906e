# For contributors: `pip install pre-commit && pre-commit install`. The hooks that this project
# offers to its users are in .pre-commit-hooks.yaml.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: &ruff [ruff==0.17.8] # the release that `nox -s lint` uses
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: *ruff
        types: [python]
        require_serial: true
