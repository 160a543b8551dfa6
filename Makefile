# The Kubernetes that the sandbox runs: 1.34 or 1.37.
export K8S_VERSION ?= 1.34
# The containerd that it runs: 1.7, 2.1, 2.2 or 2.3.
export CONTAINERD_VERSION ?= 2.3
# go-nvml's bindings name every deprecated call of the driver.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations
# golangci-lint files its findings by content, but with absolute paths. From a cache that
# two checkouts share, it would look for one's nolint comments in the other, which may be gone.
export GOLANGCI_LINT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuslice/lint$(CURDIR)

PKG ?= ./...
# Set to -race for the race detector.
RACE ?=
CONTAINERDS ?= 1.7 2.1 2.2 2.3
FAULTS ?= 102
SEED ?= 1
# The folder of the openb_*.csv files of Alibaba's cluster-trace-gpu-v2023.
TRACES ?=
# The platforms for which `make dist` builds the kubectl plugin. Each takes minutes.
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

TOOL = go run ./e2e/hack/tools
GENERATED = api config/crd charts/gpuslice/crds docs/reference/fields.md
CLUSTER_TESTS = $(filter-out ./e2e/spark/ ./e2e/kueue/ ./e2e/karpenter/ ./e2e/cgroupv2/,$(sort $(dir $(shell grep -l internal/harness ./e2e/*/*_test.go))))
# The programs that these tests run are no input that Go's test cache knows of.
# One package runs at a time, since the main job's tests hold the product to times in seconds.
E2E = go test $(RACE) -count=1 -p=1 -timeout=60m
# go test hides what a package that passes has said.
LEFT_OUT = @[ "$$(id -u)" = 0 ] || echo "Left out without root: each test that starts a pod, so hand-over, enforcement, installation, the soak and Spark's jobs."
BENCH = go test -run='^$$' -timeout=60m

.PHONY: help demo test test-unit test-e2e test-cgroup-v2 e2e-runtimes e2e-spark e2e-kueue e2e-karpenter soak bench bench-admission bench-packing bench-scheduling bench-agent bench-gate bench-fleet bench-report hwcheck
.PHONY: sandbox build dist push generate verify lint vet bin/sandbox

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: bin/sandbox ## Show the whole path on a cluster with simulated GPUs, then remove it
	@bin/sandbox demo

test: test-unit test-e2e ## Run the tests, installing all that they need

test-unit: ## Run the tests that need no cluster and install nothing
	go test $(RACE) -short $(PKG)

test-e2e: ## Run the chart's tests and those that start a cluster, bar Spark's
	$(E2E) ./e2e/chart ./e2e/report $(CLUSTER_TESTS)
	$(LEFT_OUT)

test-cgroup-v2: ## Run whole pods on cgroup v2, in an emulated machine (needs Debian and qemu)
	go test -c -o bin/ ./e2e/cgroupv2
	bin/cgroupv2.test -prebuild
	e2e/cgroupv2/vm.sh env GPUSLICE_PREBUILT=1 bin/cgroupv2.test -test.v

e2e-runtimes: ## Run the main job and the gate's tests on each of CONTAINERDS (needs root)
	for version in $(CONTAINERDS); do \
	  CONTAINERD_VERSION=$$version $(E2E) ./e2e/mainjob ./e2e/gate -skip='TestRecipe|TestHugePods' || exit; \
	done

e2e-spark: ## Run real Spark, with and without its operator
	$(E2E) ./e2e/spark/...
	$(LEFT_OUT)

e2e-kueue: ## Run real Kueue, which is built first
	$(E2E) ./e2e/kueue

# Its scenarios mostly wait, so they all run at once.
e2e-karpenter: ## Buy and remove nodes with real Karpenter (needs root)
	$(E2E) -parallel=16 ./e2e/karpenter

soak: ## Churn pods through FAULTS faults, from SEED
	$(E2E) -v ./e2e/soak -faults=$(FAULTS) -seed=$(SEED)

bench: bench-admission bench-packing bench-scheduling bench-agent bench-gate bench-fleet bench-report ## Run the benchmarks below

# GOGC is the chart's.
bench-admission: ## Time the webhook's handler, and creating a pod
	GOGC=800 $(BENCH) ./webhook -bench='Handler$$' -benchtime=20000x
	GOGC=800 $(BENCH) ./webhook -bench=BySize -benchtime=5x
	$(BENCH) ./e2e/admission -bench=PodCreate -benchtime=300x

bench-packing: ## Simulate packing, also of Alibaba's traces if TRACES names their folder
	go run ./e2e/bench/packing -traces='$(TRACES)'

bench-scheduling: ## Measure the scheduler and the extender on a real control plane
	$(BENCH) ./extender/internal/server -bench=Filter -benchtime=1000x
	$(BENCH) ./e2e/bench/scheduling -bench=. -benchtime=1x -traces='$(abspath $(TRACES))'

bench-agent: ## Measure the node agent's cost, its shares and its kills (needs root)
	$(BENCH) ./e2e/bench/agent -bench=. -benchtime=1x

bench-gate: ## Measure what the gate adds to a call, and its memory and CPU time (needs root)
	$(BENCH) ./e2e/gate -bench=. -benchtime=1x

bench-fleet: ## Simulate teams on one fleet, with and without lending, idle reclaim and moves
	GOGC=400 go run ./e2e/bench/fleet -plot=docs/design/fleet.svg

bench-report: ## Report on a generated month, from a real Prometheus
	$(BENCH) ./e2e/report -bench=Month -benchtime=1x

hwcheck: ## Try the agent's code on this machine's real GPU (needs root)
	go build -o bin/ ./nodeagent/hwcheck
	bin/hwcheck

sandbox: build ## Leave a cluster running, with the chart installed
	bin/sandbox up

build: bin/sandbox ## Build the programs into bin/
	go build -o bin/ ./cmd/...

bin/sandbox:
	@echo "· building bin/sandbox (the first build takes a few minutes)"
	@go build -o bin/ ./e2e/sandbox

dist: ## Write a release into dist/ (VERSION=v1.2.3, PLATFORMS=linux/amd64)
	rm -rf dist
	go run ./e2e/hack/dist -version='$(VERSION)' -platforms='$(PLATFORMS)'

push: ## Send dist/'s images to REGISTRY
	$(if $(REGISTRY),,$(error name the registry, as in: make push REGISTRY=registry.example.com/gpu))
	go run ./e2e/hack/dist -push='$(REGISTRY)'

generate: ## Write the deep copies, the CRDs and the reference
	$(TOOL) controller-gen object crd paths=./api/... output:crd:dir=config/crd
	cp config/crd/*.yaml charts/gpuslice/crds/
	go run ./e2e/hack/reference docs/reference/fields.md

verify: ## Fail if a generated file or go.mod has drifted
	@sums() { find $(GENERATED) -type f | sort | xargs sha256sum; }; before=$$(sums); \
	$(MAKE) --no-print-directory generate && [ "$$before" = "$$(sums)" ] || \
	{ echo "generated files were out of date: commit what make generate has just written"; exit 1; }
	go mod tidy -diff

lint: ## Run golangci-lint, on tests too
	$(TOOL) golangci-lint run $(PKG)

vet: ## Run go vet
	go vet $(PKG)
