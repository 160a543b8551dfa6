# The Kubernetes that the sandbox runs: 1.34 or 1.37.
export K8S_VERSION ?= 1.34
# go-nvml's bindings name every deprecated call of the driver.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

PKG ?= ./...
TOOL = go run ./e2e/tools

.PHONY: help build generate lint sandbox bin/sandbox

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

bin/sandbox:
	go build -o bin/ ./e2e/sandbox

build: bin/sandbox ## Build the programs into bin/
	go build -o bin/ ./cmd/...

sandbox: bin/sandbox ## Leave a cluster running, with the chart installed
	bin/sandbox up

generate: ## Write the deep copies and the CRDs
	$(TOOL) controller-gen object crd paths=./api/... output:crd:dir=config/crd
	cp config/crd/*.yaml charts/gpuslice/crds/

lint: ## Run golangci-lint, on tests too
	$(TOOL) golangci-lint run $(PKG)
