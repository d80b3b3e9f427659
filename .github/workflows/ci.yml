name: CI
on: [push, pull_request]

jobs:
  without-ros:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - run: make lint test test-slow test-oldest test-carla test-devkit

  ros:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        distro: [humble, jazzy]
    container:
      image: ros:${{ matrix.distro }}
      # Network and mount namespaces of our own need this.
      options: --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined
    steps:
      - uses: actions/checkout@v4
      - name: Install dependencies
        run: |
          apt-get update
          apt-get install -y iproute2 python3-venv xvfb ros-${{ matrix.distro }}-rmw-cyclonedds-cpp
          rosdep update --rosdistro ${{ matrix.distro }}
          rosdep install --from-paths . --rosdistro ${{ matrix.distro }} -y
      - run: .ci/with-ros ${{ matrix.distro }} .ci/test-nodes
