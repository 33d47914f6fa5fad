# For your own repository: copy to .github/workflows/, and set the repository variable
# SCRATCHNET to the pip address that you install scratchnet from (git+https://...).
name: gradients

on: [push, pull_request]

jobs:
  replay:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: pip install jinja2 ml-dtypes numpy pytest rich safetensors threadpoolctl typer
      - run: pip install --no-deps "$SCRATCHNET"
        env:
          SCRATCHNET: ${{ vars.SCRATCHNET }}
      - run: pytest --scratchnet-replay=baseline --scratchnet-report=report.html
      - uses: actions/upload-artifact@v6
        if: failure()
        with:
          name: report
          path: report.html
