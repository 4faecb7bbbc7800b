# `make demo` and `make test` install what they need into a virtual environment of their own.
# With ROS sourced, it uses that ROS's Python and sees the system's packages.
ifdef ROS_DISTRO
ROS_LIBRARIES := $(wildcard $(addsuffix /lib/python3.*,$(subst :, ,$(AMENT_PREFIX_PATH))))
PYTHON_NAME := $(notdir $(lastword python3 $(ROS_LIBRARIES)))
else
PYTHON_NAME := python$(shell cat .python-version)
endif
# The first that starts: a version manager's shim may exist without the interpreter behind it.
PYTHON ?= $(shell for python in $(if $(ROS_DISTRO),/usr/bin/$(PYTHON_NAME)) \
	$(addsuffix /$(PYTHON_NAME),$(subst :, ,$(PATH))) $$(uv python find $(PYTHON_NAME) 2>/dev/null); \
	do "$$python" -c '' 2>/dev/null && echo "$$python" && break; done)
VENV ?= .venv$(if $(ROS_DISTRO),-$(ROS_DISTRO))
# The default directory may hold another Python's environment. One that you name is never cleared.
VENV_OPTIONS = $(if $(filter file,$(origin VENV)),--clear) $(if $(ROS_DISTRO),--system-site-packages)
ARGS ?= -n 2 --dist loadfile
PIP = $(VENV)/bin/python -m pip install --quiet

export ROS_AUTOMATIC_DISCOVERY_RANGE = LOCALHOST

.PHONY: demo test lint

demo: $(VENV)/has-runtime
	$(VENV)/bin/python -m dmsr_ros demo

test: $(VENV)/has-test-tools
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/has-test-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/has-runtime: .python-version requirements/runtime.txt requirements/ros.txt
	$(if $(PYTHON),,$(error $(PYTHON_NAME) was not found. Install it with \
		`sudo apt install $(PYTHON_NAME)-venv` or `uv python install $(PYTHON_NAME:python%=%)`, \
		or name another with `make PYTHON=python3.12`))
	$(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)
	$(PIP) -r requirements/runtime.txt $$($(VENV)/bin/python requirements/platform_pins.py)
ifndef ROS_DISTRO
	$(PIP) --only-binary 'ros-rclpy' -r requirements/ros.txt || echo "There are no ROS wheels for this platform."
endif
	touch $(VENV)/COLCON_IGNORE $@

$(VENV)/has-test-tools: $(VENV)/has-runtime requirements/test.txt
	$(PIP) -r requirements/test.txt
	touch $@
