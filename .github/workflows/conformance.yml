name: conformance

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: bash .ci/run

  thorough:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: make .venv/installed && .venv/bin/scratchnet download data
      - run: SCRATCHNET_MNIST=$PWD/data make test-all

  nightly:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: pip install . pytest-xdist
      - run: scratchnet download data
      - name: Deep run with a fresh seed
        run: >-
          pytest --pyargs scratchnet_conformance.suite -n auto --scratchnet-profile=deep
          --scratchnet-data=data --scratchnet-report=report.html --junitxml=junit.xml
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: report
          path: |
            report.html
            junit.xml
