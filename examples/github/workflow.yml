# Save as .github/workflows/speed.yml. It fails a pull request that makes a training step more than 5% slower.
name: Training speed
on: pull_request
permissions:
  contents: read

jobs:
  speed:
    runs-on: ubuntu-latest  # or a runner with GPUs
    steps:
      - uses: actions/checkout@v4
        with: {path: base, ref: "${{ github.event.pull_request.base.sha }}"}
      - uses: actions/checkout@v4
        with: {path: new}  # the pull request, merged into that base
      - uses: actions/checkout@v4
        with: {path: stallscope, repository: YOUR_ACCOUNT/stallscope}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install ./stallscope -r new/requirements.txt
      - name: Run both in turn
        run: stallscope sweep new/speed.yaml --out speed
      - name: Compare
        run: >-
          stallscope compare speed speed --base-config c00 --new-config c01
          --fail-if-slower 5% --format markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: speed, path: speed/report.html}
