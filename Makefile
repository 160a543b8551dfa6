PKG ?= ./...

generate:
	controller-gen object crd paths=./api/... output:crd:dir=config/crd
	mkdir -p charts/gpuslice/crds && cp config/crd/*.yaml charts/gpuslice/crds/

lint:
	golangci-lint run $(PKG)
