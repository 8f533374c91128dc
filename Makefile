PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-models fuzz conformance zoo example-target check gpu-check gpu-bundle bench bench-others bench-generation bench-shipping bench-kernels profile clean

demo: .venv/.torch
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal

# Pretrained models, which this downloads, small models of many other architectures, and the slow variants of tests.
test-models: .venv/.dev
	$(BIN)/pytest -m "(models or slow) and not hardware"

# Every kernel family at every small size, for every CPU variant; MINUTES=60 runs for that long, and not for one lap.
fuzz: .venv/.dev
	$(BIN)/python -m fuzz $(if $(MINUTES),--minutes $(MINUTES)) $(ARGS)

# PyTorch's OpInfo database and ONNX's node tests; ARGS="--suite onnx" runs one. `make test` runs a sample of each.
conformance: .venv/.dev
	$(BIN)/python -m conformance --page docs/operators.md $(ARGS)

# A small instance of every architecture in timm and transformers, which takes hours; ARGS="--resume" goes on.
zoo: .venv/.dev
	$(BIN)/python -m conformance.zoo --page docs/operators.md $(ARGS)

# Installs the example of a plug-in beside the environment, not in it, and runs the conformance kit on it.
example-target: .venv/.dev
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --upgrade --target build/plug-ins examples/narrow_target
	PYTHONPATH=build/plug-ins $(BIN)/stepwell targets --check narrow

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a machine with a GPU: the results first, and then the speed. It downloads no model.
gpu-check: .venv/.dev
	$(BIN)/pytest -n 4 -m "(hardware or vulkan) and not models" tests/gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# A folder that checks and times a GPU on a machine without Stepwell; ARGS="'matmul-*' --targets vulkan" picks what.
gpu-bundle: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_bundle $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-others: .venv/.bench
	$(BIN)/python -m benchmarks.compare --models others --out build/others $(ARGS) \
		--engines inductor onnxruntime openvino stepwell_compile

bench-generation: .venv/.bench-generation
	$(BIN)/python -m benchmarks.generation $(ARGS)

bench-shipping: .venv/.bench
	$(BIN)/python -m benchmarks.shipping $(ARGS)

bench-kernels: .venv/.bench
	$(BIN)/python -m benchmarks.kernels $(ARGS)

MODEL ?= resnet18
profile: .venv/.bench
	$(BIN)/python -m benchmarks.profile $(MODEL)

clean:
	rm -rf .venv build

# So that a test which starts an interpreter does not compile the frameworks' source again.
unexport PYTHONDONTWRITEBYTECODE

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# A stamp for each extra. Each includes `torch`. Most of the frameworks' modules are never imported, so none is
# compiled ahead.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	@touch $@ .venv/.torch
