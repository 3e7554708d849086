name: test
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
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        debian: ["12", "13"]
    container:
      image: debian:${{ matrix.debian }}
      # The tests start Docker engines and Bubblewrap, and an engine's layers cannot lie on the container's own.
      options: --privileged --init --cgroupns=host --volume /var/tmp
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git python3
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The test of a rolling upgrade builds the last release.
          persist-credentials: false
      - run: tests/run
