PYTHON ?= python3
VENV := .venv
ROS_DISTROS := $(patsubst /opt/ros/%/setup.bash,%,$(wildcard /opt/ros/humble/setup.bash /opt/ros/jazzy/setup.bash))
# It has a build folder of its own, since the node tests may be running. Its first call installs,
# which cannot be done in the network namespace of .ci/with-carla.
WITH_ROS_FOR_CARLA := env CARLA_SYNC_ROS_BUILD=$(CURDIR)/.envs/ros-for-carla .ci/with-ros $(lastword $(ROS_DISTROS))
ROS_FREE := --ignore test/nodes --ignore test/simulation/carla
# A file stays on one core, so that its fixtures are made once. Files start in the order of their
# names, which puts the longest ones, of alignment and calibration, first.
ON_EVERY_CORE := --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
# A sourced ROS must not leak into the environments that are meant to be free of it.
unexport PYTHONPATH
# The tests start hundreds of programs, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-slow test-ros test-carla test-devkit test-oldest environments lint bench

demo: DRIVE := recordings/demo_$(shell date +%Y%m%d_%H%M%S)
demo: $(VENV)/.demo-ready
	$(VENV)/bin/carla-sync collect --simulator builtin --duration 10 -o $(DRIVE)
	$(VENV)/bin/carla-sync view $(DRIVE) --video $(DRIVE).mp4
	$(VENV)/bin/carla-sync overlay $(DRIVE) --no-check --camera rgb_front --end 0.1 -o $(DRIVE)_lidar
	@echo
	@echo "Open the video:    $(DRIVE).mp4"
	@echo "Open the picture:  $(DRIVE)_lidar/overlays/rgb_front/000000.png"
	@echo
	@echo "Next, explore the drive in 3D, or turn it into a dataset:"
	@echo "  $(VENV)/bin/pip install -e '.[view]' && $(VENV)/bin/carla-sync view $(DRIVE)"
	@echo "  $(VENV)/bin/carla-sync export $(DRIVE) --format nuscenes -o $(DRIVE)_nuscenes"

# The quick tier. It is the same with or without ROS.
test: $(VENV)/.ready
	$(VENV)/bin/pytest $(ON_EVERY_CORE) -m quick --ignore test/nodes

test-all: test test-slow test-ros

test-slow: $(VENV)/.ready
	$(VENV)/bin/pytest $(ON_EVERY_CORE) -m "not quick and not devkit" $(ROS_FREE)

test-ros: $(ROS_DISTROS:%=test-ros-%)
	$(if $(ROS_DISTROS),,@echo "The node tests are skipped, since /opt/ros has neither Humble nor Jazzy.")

test-ros-%:
	.ci/with-ros $* .ci/test-nodes

test-carla: $(VENV)/.ready
	.ci/with-carla $(VENV)/bin/pytest test/simulation/carla
	$(if $(ROS_DISTROS),$(WITH_ROS_FOR_CARLA) true && \
	  .ci/with-carla $(WITH_ROS_FOR_CARLA) python -m pytest test/nodes/test_official_client.py)

test-devkit: $(VENV)/.ready .envs/devkit/.ready
	$(VENV)/bin/pytest -m devkit $(ROS_FREE)

test-oldest:
	.ci/with-oldest python -m pytest $(ON_EVERY_CORE) -m "not devkit" $(ROS_FREE)

environments: $(VENV)/.ready
	.ci/with-oldest true
	@set -e; for distro in $(ROS_DISTROS); do .ci/with-ros $$distro true; done

lint: $(VENV)/.ready
	$(VENV)/bin/pip install --quiet -e '.[lint]'
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.ready
	$(VENV)/bin/python -m benchmarks $(if $(JSON),--json "$(JSON)") $(if $(ONLY),--only "$(ONLY)")

$(VENV)/.demo-ready: setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -e '.[video]'
	touch $@

# Only this environment has a NumPy that is new enough for Rerun.
$(VENV)/.ready: setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -e '.[test,view]'
	touch $@

# The devkit pins NumPy below 2, so it needs an environment of its own, and an older Python.
.envs/devkit/.ready:
	.ci/with-oldest python -m venv .envs/devkit
	.envs/devkit/bin/pip install --quiet nuscenes-devkit==1.2.0
	touch $@
