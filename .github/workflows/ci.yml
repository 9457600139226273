name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 35
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
  neon:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test-native
  metal:
    runs-on: macos-15
    timeout-minutes: 30
    env:
      PYTHONSAFEPATH: "1" # So the kernels are those that the package ships.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "pip>=25.1"
      - run: python -m pip install ".[torch]" --group test
      # With no GPU the tests would all be skipped, and the job would pass.
      - run: python -c "import torch; assert torch.backends.mps.is_available()"
      - run: python -m pytest -m gpu tests/torch/backends/test_metal.py
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-14]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      PYTHONSAFEPATH: "1" # The installed package is tested, and not the checkout.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "pip>=25.1"
      - run: python -m pip install ".[serve]" --group test
      - run: python -m pytest "@tests/portable.txt"
