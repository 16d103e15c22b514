PYTHON ?= python3
BIN := .venv/bin
# The packages as setup.py nests them, which is how the type and layer checks must see them.
INSTALLED := build/lint

.PHONY: install demo test lint soak gpu-check

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/foresight train quickstart-ntp
	$(BIN)/foresight train quickstart
	$(BIN)/foresight analyse runs/quickstart-ntp --tokens 32768
	$(BIN)/foresight analyse runs/quickstart --tokens 32768
	$(BIN)/foresight bench-decoding runs/quickstart --max-new-tokens 64 --lengths 2 --temperatures 1
	$(BIN)/foresight report runs/quickstart runs/quickstart-ntp --out runs/quickstart/report.html

# Three workers on two cores, since the tests of Slurm and of hangs mostly wait.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

soak: install
	$(BIN)/python tests/soak.py
	$(BIN)/pytest -m soak
	FORESIGHT_TEST_SEEDS=20 $(BIN)/pytest tests/jobs/test_reuse.py -k any_history

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(INSTALLED) && mkdir -p $(INSTALLED) && cp -r data_pipeline megatron_ext $(INSTALLED)
	cp -r eval recipes slurm $(INSTALLED)/megatron_ext
	cd $(INSTALLED) && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache"
	cd $(INSTALLED) && "$(CURDIR)/$(BIN)/lint-imports" "$(CURDIR)/pyproject.toml" --no-cache --no-logo
