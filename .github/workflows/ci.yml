name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Tests that need nvcc or llama-server are skipped wherever those are missing.
      - name: Install nvcc and llama.cpp
        id: tools
        if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          # cuda-nvcc-impl is nvcc without a host compiler of its own, so it uses the runner's g++.
          create-args: --channel conda-forge cuda-nvcc-impl=13.0 llama.cpp=*=cpu*
          init-shell: none
      - name: Put nvcc and llama-server on the PATH
        if: runner.os == 'Linux'
        env:
          TOOLS: ${{ steps.tools.outputs.environment-path }}
        run: |
          "$TOOLS/bin/nvcc" --version
          "$TOOLS/bin/llama-server" --version
          echo "$TOOLS/bin" >> "$GITHUB_PATH"
      - run: bash .ci/run
