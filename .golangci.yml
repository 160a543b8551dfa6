version: "2"
run:
  timeout: 20m
  allow-serial-runners: true
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, gocritic, intrange, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    depguard:
      rules:
        api:
          files: ["${base-path}/api/**"]
          deny:
          - &webhook {pkg: github.com/gpuslice/gpuslice/webhook, desc: the three programs share only api}
          - &extender {pkg: github.com/gpuslice/gpuslice/extender, desc: the three programs share only api}
          - &nodeagent {pkg: github.com/gpuslice/gpuslice/nodeagent, desc: the three programs share only api}
        webhook:
          files: ["${base-path}/webhook/**", "${base-path}/cmd/gpuslice-webhook/**"]
          deny: [*extender, *nodeagent]
        extender:
          files: ["${base-path}/extender/**", "${base-path}/cmd/gpuslice-extender/**"]
          deny: [*webhook, *nodeagent]
        nodeagent:
          files: ["${base-path}/nodeagent/**", "${base-path}/cmd/gpuslice-agent/**"]
          deny: [*webhook, *extender]
    nolintlint: {require-explanation: true, require-specific: true}
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt]
