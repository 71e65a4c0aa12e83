# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Older versions of Keras lie in folders of their own, which go before the installed one.
OLDEST_KERAS := .venv/keras-3.11.0
HUB_KERAS := .venv/keras-3.15.1
OLDEST_TORCH := .venv/torch-2.11.0
TRANSFORMERS_JS := .venv/transformers-js-4.3.2
SMOKE := --dist=load -m keras tests/test_stored.py
# It halves the time that the pinned JAX takes to compile tiny programs. TensorFlow aborts on it.
QUICK_JAX := XLA_FLAGS=--xla_cpu_use_fusion_emitters=false
BY_BACKEND := $(addprefix tests/frontends/keras/,test_errors.py test_own_model.py qat/test_fit.py)
TENSORFLOW_CODE := tests/frontends/keras/test_tensorflow_code.py
KERAS_2 := tests/frontends/keras/keras2
HUB_TESTS := --dist=load tests/frontends/keras/test_keras_hub.py
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

export KERAS_BACKEND ?= jax
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test test-all test-matrix lint docs bench constraints clean

demo: .venv/.base
	$(BIN)/eightfold demo

test: .venv/.base
	$(QUICK_JAX) $(PYTEST) -m "not extras and not slow"

# Every test that `make test` leaves out, once. JAX takes long to compile, so the slow Keras tests
# run on PyTorch, and only those that depend on the backend run on the others too.
test-all: export REQUIRE_EXTRAS = 1
test-all: .venv/.all $(OLDEST_KERAS) $(HUB_KERAS) $(TRANSFORMERS_JS)
	TRANSFORMERS_JS=$(TRANSFORMERS_JS) $(PYTEST) -m extras --ignore=$(KERAS_2)
	KERAS_BACKEND=tensorflow $(PYTEST) --dist=load $(KERAS_2)
	$(QUICK_JAX) $(PYTEST) $(KERAS_2) -k "(test_files or test_live) and (sizes or custom or lambda)"
	$(QUICK_JAX) $(PYTEST) -m "slow and not keras and not extras"
	KERAS_BACKEND=torch $(PYTEST) -m "keras and slow and not extras"
	$(QUICK_JAX) $(PYTEST) $(BY_BACKEND) -m "slow and not extras"
	KERAS_BACKEND=torch $(PYTEST) $(BY_BACKEND) -m "not slow and not extras"
	KERAS_BACKEND=tensorflow $(PYTEST) $(BY_BACKEND) $(TENSORFLOW_CODE) -m "not extras"
	PYTHONPATH=$(OLDEST_KERAS) KERAS_BACKEND=torch $(PYTEST) $(SMOKE)
	PYTHONPATH=$(HUB_KERAS) $(BIN)/python -c 'import keras_hub'
	PYTHONPATH=$(HUB_KERAS) KERAS_BACKEND=torch $(PYTEST) $(HUB_TESTS)

# The repeats: every Keras test on every backend, and on the oldest Keras; and the oldest PyTorch.
test-matrix: export REQUIRE_EXTRAS = 1
test-matrix: test test-all $(OLDEST_TORCH)
	PYTHONPATH=$(OLDEST_TORCH) $(PYTEST) tests/frontends/eager/test_torch.py tests/frontends/eager/test_routes.py
	$(QUICK_JAX) $(PYTEST) -m "keras and slow and not extras"
	$(QUICK_JAX) $(PYTEST) $(KERAS_2)
	KERAS_BACKEND=torch $(PYTEST) $(KERAS_2)
	KERAS_BACKEND=torch $(PYTEST) -m "keras and not slow and not extras"
	KERAS_BACKEND=tensorflow $(PYTEST) -m "keras and not extras"
	PYTHONPATH=$(OLDEST_KERAS) KERAS_BACKEND=torch $(PYTEST) -m "keras and not extras"
	PYTHONPATH=$(OLDEST_KERAS) $(PYTEST) $(SMOKE)
	PYTHONPATH=$(OLDEST_KERAS) KERAS_BACKEND=tensorflow $(PYTEST) $(SMOKE)
	PYTHONPATH=$(HUB_KERAS) $(PYTEST) $(HUB_TESTS) -k "gpt2 or llama"

lint: .venv/.base
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build

bench: .venv/.bench $(HUB_KERAS)
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)")

# TensorFlow holds h5py at a version that has no wheel for Python 3.14.
constraints: .venv/.bench .venv/.docs
	$(BIN)/python -m pip freeze --exclude-editable | grep == \
		| sed 's/+cpu$$//; s/^h5py==.*/&; python_version < "3.14"/' > constraints.txt

clean:
	rm -rf .venv build dist eightfold-demo

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(INSTALL) --editable ".[keras,litert]" --group dev
	touch $@

# With their dependencies, keras-hub and tf_keras would each bring a second TensorFlow.
.venv/.all: .venv/.base
	$(INSTALL) --editable ".[keras,tensorflow,openvino]" --group backends --group hub
	$(INSTALL) --no-deps keras-hub tf_keras
	touch $@

.venv/.docs: .venv/.base
	$(INSTALL) --group docs
	touch $@

.venv/keras-%: .venv/.base
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ keras==$*
	touch $@

.venv/transformers-js-%: .venv/.base
	npm install --silent --ignore-scripts --prefix $@ @huggingface/transformers@$*
	touch $@

# On Linux this is a build for CUDA, of several GB.
.venv/torch-%: .venv/.base
	$(BIN)/python -m pip install --quiet --upgrade --target $@ torch==$*
	touch $@

.venv/.bench: .venv/.all
	$(INSTALL) --group bench
	$(INSTALL) --no-deps ai-edge-quantizer
	touch $@
