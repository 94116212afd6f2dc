# Each target first makes .venv and builds the extension, if they are out of date.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f) setup.py pyproject.toml
PINS := third_party/requirements-dev.txt
OLDEST_TRITON := 3.6.0
FLASHINFER := 0.7.8
NEWEST_TRL := 1.20.0
TORCHVISION := build/torchvision-0.28.0
WITH_TORCHVISION := PYTHONPATH=$(CURDIR)/$(TORCHVISION)
ON_RAY := tests/on_ray/isolated.sh

.PHONY: demo grpo test lint bench test-full test-avx512-emulated test-arm test-installs
.PHONY: test-slow test-exhaustive test-cuda test-gpu test-oldest-triton test-flashinfer
.PHONY: test-oldest test-newest test-trainers test-trl test-verl test-openrlhf test-pool test-under-trl
.PHONY: test-clients test-vision smollm2

demo: .venv/.engine
	$(BIN)/rollout-engine generate --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--prompts examples/prompts.jsonl -n 4 --max-new-tokens 96 --temperature 0.7 --seed 0 \
		--format text

grpo: .venv/.engine
	$(BIN)/python examples/grpo.py $(ARGS)

# No test needs a GPU. One process runs on each core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
test: .venv/.dev
	$(PYTEST) --ignore-glob='*/test_cuda_*' -m "not slow and not exhaustive"

test-slow: .venv/.dev
	$(PYTEST) --ignore-glob='*/test_cuda_*' -m "slow and not exhaustive"

test-exhaustive: .venv/.dev $(TORCHVISION)
	OMP_NUM_THREADS=1 $(PYTEST) -m exhaustive
	$(WITH_TORCHVISION) $(PYTEST) tests/vision -m exhaustive

# The kernels run in Triton's interpreter, and are compiled for each architecture.
test-cuda: .venv/.dev
	OMP_NUM_THREADS=1 $(PYTEST) tests/test_cuda_*.py -m "not exhaustive"

# transformers' processors need torchvision, which the other suites show that text does without.
test-vision: .venv/.dev $(TORCHVISION)
	$(WITH_TORCHVISION) $(PYTEST) tests/vision -m "not exhaustive"

test-under-trl: .venv/.dev $(TORCHVISION)
	$(WITH_TORCHVISION) $(BIN)/pytest -q tests/trainers/test_trl*.py -m "not slow"

# It needs a GPU, so it takes an environment of yours that has the package and a CUDA build of torch.
test-gpu:
	$(PYTHON) -m pytest -q tests/on_gpu

test-oldest-triton: build/triton-$(OLDEST_TRITON)
	PYTHONPATH=$(CURDIR)/$< $(BIN)/pytest -q tests/test_cuda_compile.py tests/test_cuda_kernels.py \
		-k "compile or philox or transformers or one-rule or tied or shifts"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc -type f)

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

test-full: test test-slow test-vision test-cuda test-exhaustive test-pool test-trainers \
	test-avx512-emulated test-oldest test-newest test-clients test-installs test-oldest-triton \
	test-flashinfer test-arm

test-pool: .venv/.dev smollm2 $(TORCHVISION)
	$(WITH_TORCHVISION) $(ON_RAY) $(BIN)/pytest -q tests/on_ray

test-trainers: test-trl test-verl test-openrlhf

test-trl: build/envs/trl/.engine $(TORCHVISION) build/trl-$(NEWEST_TRL)
	$(WITH_TORCHVISION) $(<D)/bin/pytest -q tests/trainers/test_trl*.py
	$(WITH_TORCHVISION):$(CURDIR)/$(lastword $^) $(<D)/bin/pytest -q tests/trainers/test_trl*.py

test-verl test-openrlhf: test-%: build/envs/%/.engine smollm2 $(TORCHVISION)
	$(WITH_TORCHVISION) $(ON_RAY) $(<D)/bin/pytest -q tests/trainers/test_$**.py

# verifiers and lm-eval against the server.
test-clients: build/envs/clients/.engine smollm2
	HF_HUB_DISABLE_TELEMETRY=1 $(<D)/bin/pytest -q tests/clients

# Ray's tests have no network.
smollm2: .venv/.engine
	$(BIN)/rollout-engine generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hi \
		--max-new-tokens 1 >/dev/null

test-flashinfer: .venv/.dev build/flashinfer-python-$(FLASHINFER)
	ROLLOUT_ENGINE_FLASHINFER_SOURCE=$(lastword $^)/flashinfer $(BIN)/pytest -q tests/test_cuda_flashinfer.py

# The 16-lane kernels in plain vector code, on any x86 processor. The same build tries the
# threads that serve without OpenMP, and runs under the sanitizers. It names the newest set, so
# that a build which has left that set out fails.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
test-avx512-emulated: .venv/.dev
	rm -rf build/emulated
	ROLLOUT_ENGINE_EMULATE_AVX512=1 ROLLOUT_ENGINE_NO_OPENMP=1 \
		CPPFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" \
		$(BIN)/python setup.py -q build --force --build-base build/emulated \
		--build-lib build/emulated/lib
	cd build/emulated/lib && ROLLOUT_ENGINE_ISA=avx512-amx ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(CURDIR)/$(BIN)/python -m pytest -o pythonpath= --capture=sys \
		$(addprefix $(CURDIR)/tests/test_,kernels.py sum_trees.py noise.py models.py one_rule.py sampler.py speculation.py fp8.py int8.py compute_dtype.py hogwild.py experts.py training_kernels.py row_kernels.py attention_shapes.py delta_kernel.py lora_kernels.py mrope_kernel.py) \
		-k "not rare and not smollm2 and not counts_fit and not (test_the_one_rule and not avx512) \
		and not ((test_fp8 or test_int8) and (avx512-amx or avx512-bf16))"

# The Arm build and its tests, under qemu. It needs qemu-aarch64, aarch64-linux-gnu-g++ and mmdebstrap.
test-arm: build/arm/.pins
	tests/on_arm.sh $(CURDIR)/build/arm

FOR_ARM = $(BIN)/pip install -q --target $(@D)/packages --python-version 3.11 --only-binary :all: \
	--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
build/arm/.pins: third_party/requirements-arm.txt | .venv/.dev
	rm -rf $(@D)
	mmdebstrap --quiet --variant=extract --architectures=arm64 \
		--include=python3,libpython3-dev,libgomp1,libstdc++6 bookworm $(@D)
	$(FOR_ARM) -r $<
	$(FOR_ARM) --no-deps -r $(<:.txt=-no-deps.txt)
	touch $@

# One wheel beside the oldest and the newest torch and transformers: the tests that depend on them.
OF_VERSIONS := models checkpoints updates wrappers training conversion exact exact_sharing fp8 experts \
	combinations tensor_parallel adapters hogwild pruning stops sleep cli examples docs constraints \
	server server_safety server_trainers conversations configs families lora lora_sources
test-newest: ALSO := $(filter-out %_cli.py %_cuda.py,$(wildcard $(CURDIR)/tests/vision/test_*.py))
test-oldest test-newest: test-%: build/envs/%/.engine
	cd $(<D) && bin/pytest -q -o pythonpath= $(OF_VERSIONS:%=$(CURDIR)/tests/test_%.py) $(ALSO) \
		-k "not ctrl_c and not cuda"

# Needs qemu-x86_64. The git URL has the last commit.
test-installs: build/wheel
	tests/installs.sh $(CURDIR)/$(BIN)/python $(CURDIR)/build/wheel/*.whl

# An environment from third_party/, and then our wheel in it.
.PRECIOUS: build/envs/%/.pins
build/envs/%/.pins: third_party/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $< psutil pytest
	$(foreach bare,$(wildcard $(<:.txt=-no-deps.txt)),$(@D)/bin/pip install -q --no-deps -r $(bare))
	touch $@

build/envs/%/.engine: build/envs/%/.pins build/wheel
	$(@D)/bin/pip uninstall -q -y rollout-engine
	$(@D)/bin/pip install -q build/wheel/*.whl
	touch $@

build/wheel: $(NATIVE) $(shell find rollout_engine -name '*.py' -o -name '*.yaml') | .venv/.dev
	rm -rf $@ build/lib.*/rollout_engine/*/
	$(BIN)/pip wheel -q --no-deps --wheel-dir $@ .

# A package on its own, outside .venv.
UNPACK = rm -rf $@.partial && $(BIN)/pip install -q --no-deps --no-compile --target $@.partial
build/triton-%: | .venv/.dev
	$(UNPACK) triton==$* && mv $@.partial $@

build/trl-%: | .venv/.dev
	$(UNPACK) trl==$* && mv $@.partial $@

# Its wheel is built for CUDA. Beside the CPU build of torch its detection operators do not load, and
# one module would fail to describe them. The transforms that transformers uses are plain Python.
build/torchvision-%: | .venv/.dev
	$(UNPACK) torchvision==$* && : >$@.partial/torchvision/_meta_registrations.py && mv $@.partial $@

build/flashinfer-python-%: | .venv/.dev
	$(UNPACK) flashinfer-python==$* && mv $@.partial $@

.venv/.engine: $(NATIVE) $(PINS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c $(PINS) -e .
	touch $@

.venv/.dev: .venv/.engine
	$(BIN)/pip install -q -r $(PINS)
	touch $@
