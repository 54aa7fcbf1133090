# Run the default tests on the newest releases of the dependencies that pyproject.toml caps.
# A failure shows what must change before an upper bound can be raised.
name: Newest releases
on:
  schedule:
    - cron: "17 5 * * 1" # Mondays
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install the project within its bounds
        run: python -m pip install --editable '.[cpu,test]'
      - name: Upgrade every capped dependency past its bound
        shell: python
        run: |
          import subprocess
          import sys
          import tomllib

          from packaging.requirements import Requirement

          with open("pyproject.toml", "rb") as file:
              dependencies = tomllib.load(file)["project"]["dependencies"]
          capped = {
              requirement.name
              for requirement in map(Requirement, dependencies)
              if any(bound.operator in ("<", "<=", "==", "~=") for bound in requirement.specifier)
          }
          if sys.platform == "linux":
              capped.add("mlx[cpu]")  # the backend is a separate package, which must match mlx
          # pip reports the conflict with our bounds, but installs the releases all the same.
          command = [sys.executable, "-m", "pip", "install", "--upgrade", *sorted(capped)]
          subprocess.run(command, check=True)
      - run: python -m pip list
      # test_dependencies.py checks that the installed versions are within the bounds.
      - run: python -m pytest -n 2 --ignore tests/settings/test_dependencies.py
