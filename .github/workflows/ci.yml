name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the wheel session installs from a clone of this checkout
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # JAX 0.10 is tested on Python 3.11, and JAX 0.12 needs 3.12. The last is `python3`.
          python-version: |
            3.12
            3.11
      - run: .ci/run

  # A new JAX release can break this package without any change to it.
  newest-jax:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: python -m pip install nox
      - run: nox --error-on-missing-interpreters -s newest
