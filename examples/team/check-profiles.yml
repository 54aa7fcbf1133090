# Copy this to .github/workflows/ in the repository that holds profiles/.
name: Profiles
on: pull_request
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # A repository variable: the git URL of mlx-launcher, with a tag after an @.
      - run: pip install "mlx-launcher[cpu] @ git+${MLX_LAUNCHER_URL}"
        env:
          MLX_LAUNCHER_URL: ${{ vars.MLX_LAUNCHER_URL }}
      - run: launch check --strict --format github profiles/*.toml
