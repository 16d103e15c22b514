PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint soak gpu-check

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/foresight train quickstart-ntp
	$(BIN)/foresight train quickstart
	$(BIN)/foresight report runs/quickstart runs/quickstart-ntp --out runs/quickstart/report.html

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

soak: install
	$(BIN)/python tests/soak.py

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
