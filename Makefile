PYTHON ?= python3
BIN := .venv/bin
# That of the oldest supported torch. The tests compile the kernels with it too.
OLDEST_TRITON := triton==3.6.*
# Installing compiles nothing, which halves its time; what is imported must then be compiled only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-fast test-oldest test-arm kill-points link-cuts gpu-check lint docs bench constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --upgrade --target .venv/oldest-triton "$(OLDEST_TRITON); sys_platform == 'linux'"
	touch $@

demo: install
	$(BIN)/shardgen run examples/demo/job.yaml output.overwrite=true
	@$(BIN)/python examples/demo/show.py

# A new worker would be given the test that killed the last one, so a crash or a hang in native code ends the run.
PYTEST_OPTIONS := -q -n 2 --dist loadgroup --no-loadscope-reorder --max-worker-restart 0
PYTEST := $(BIN)/pytest $(PYTEST_OPTIONS)

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m 'not slow'

# The lower bounds of Ray and transformers, in an environment that takes every other package from .venv.
OLDEST := .venv/oldest
$(OLDEST)/installed: .venv/installed
	$(BIN)/python -m venv --clear $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > $$(echo $(@D)/lib/*/site-packages)/rest.pth
	sed -nE 's/^ *"(ray\[default\]|transformers)>=([0-9.]+),.*/\1==\2/p' pyproject.toml > $(@D)/bounds.txt
	test $$(wc -l < $(@D)/bounds.txt) -eq 2
	$(@D)/bin/pip install --quiet --no-compile --requirement $(@D)/bounds.txt
	touch $@

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest $(PYTEST_OPTIONS) -m 'not triton and not triton_compile' $(ARGS)

# As root, on Debian or Ubuntu. `make test` skips this test unless these packages are there.
test-arm: install
	apt-get install --yes --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	$(BIN)/pytest -q tests/workers/kernels/test_arm.py

# Too slow for CI. ARGS=--help describes each. Arrow's own allocator makes a fork costly.
kill-points: install
	ARROW_DEFAULT_MEMORY_POOL=system $(BIN)/python -m tests.faults.kill_points $(ARGS)

link-cuts: install
	$(BIN)/python -m tests.faults.link_cuts $(ARGS)

# Installs only if there is no .venv and GPU_PYTHON names no other Python, so that it runs without a network.
gpu-check: $(if $(GPU_PYTHON)$(wildcard .venv/installed),,install)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/job-keys.md and docs/job.schema.json from pipeline/spec.
docs: install
	$(BIN)/python -m docs.reference

# OpenVINO's exporter needs an older transformers. It gets our torch, and neither torchvision nor its telemetry.
.venv/openvino/installed: | install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep '^torch==' constraints.txt) openvino-genai optimum-intel
	$(@D)/bin/pip uninstall --quiet --yes torchvision openvino-telemetry
	touch $@

bench: install .venv/openvino/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.compare $(ARGS)

# Pins what .venv holds. A local suffix such as +cpu is dropped, so that any build of a version fits.
# Triton is left out, because each CUDA build of torch asks for its own.
constraints:
	{ echo '# The versions that the tests pass on. Written by `make constraints`.'; \
	  $(BIN)/pip list --format freeze --exclude-editable --exclude pip --exclude triton | sed 's/+.*//'; } > constraints.txt
