name: Systems

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  trial:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest, ubuntu-latest]
        python: ["3.9", "3.13"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install into a scratch home, and play the accidents
        shell: bash
        env:
          HOME: ${{ runner.temp }}/home
          USERPROFILE: ${{ runner.temp }}/home
        run: |
          mkdir "$RUNNER_TEMP/home" "$RUNNER_TEMP/project"
          cd "$RUNNER_TEMP/project"
          python "$GITHUB_WORKSPACE/agentdoc_hooks.py" install
          python "$GITHUB_WORKSPACE/agentdoc_hooks.py" doctor --trial

  tests:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, ubuntu-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The tests of stored formats run earlier releases.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Run the tests, and skip those whose program is missing
        run: env -u CI sh tests/run -q
