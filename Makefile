PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin

# Without bytecode on disk, every worker process compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest lint wheels benchmark cluster

demo: .venv/.installed
	$(BIN)/patchweave demo

test: .venv/.installed-dev
	$(BIN)/python $(PYTEST) -m "not slow"

test-all: test
	$(BIN)/python $(PYTEST) -m slow

# The same environment, overlaid with the lowest version of each dependency that pyproject.toml and transformers allow.
# TESTS="-m ray_release" runs only what shows that the oldest Ray works.
test-oldest: .venv/.installed-dev .venv/oldest/.installed
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python $(PYTEST) -p xdist \
	    $(or $(TESTS),-m "not slow or ray_release")

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every dependency must have a wheel on each platform. pip would read the markers for this machine, so uv resolves them.
wheels: .venv/.installed-dev
	for platform in $(PLATFORMS); do \
	    MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile pyproject.toml --extra cluster --extra torch --quiet \
	        --only-binary :all: --python-platform $$platform >/dev/null || exit 1; \
	done

# MEDIA=folder takes real photos and videos in place of drawn ones; ONLY="photos clips" runs some cases.
# FLAGS go to benchmarks/run.py.
benchmark: .venv/.installed-dev .venv-peers/.installed
	$(BIN)/python benchmarks/run.py --peers-python .venv-peers/bin/python $(if $(MEDIA),--media $(MEDIA)) $(FLAGS) $(ONLY)

cluster: .env
	docker compose up --build

.env:
	umask 077; $(PYTHON) -c "import secrets; [print(f'{name}={secrets.token_hex(20)}') for name in ('RAY_AUTH_TOKEN', 'PATCHWEAVE_S3_KEY', 'PATCHWEAVE_S3_SECRET')]" > $@

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/oldest/.installed: pyproject.toml | .venv/.installed-dev
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --resolution lowest-direct \
	    --only-binary :all: --requirement pyproject.toml $(shell $(BIN)/pip freeze | grep ^transformers==)
	touch $@

.venv-peers/.installed: benchmarks/requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
