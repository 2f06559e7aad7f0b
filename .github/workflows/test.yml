name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-classic, test-onedl, test-wheel]
    env:
      # PyPI's torch brings 5 GB of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - if: matrix.target == 'test-classic' || matrix.target == 'test-onedl'
        uses: mamba-org/setup-micromamba@v3
      - if: matrix.target != 'lint'
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: weights-${{ matrix.target }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq libgl1 libglib2.0-0
      - run: make ${{ matrix.target }}
