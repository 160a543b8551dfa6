apiVersion: v2
name: gpuslice
description: Share NVIDIA GPUs between pods, with limits that hold
type: application
version: 0.1.0
appVersion: v0.1.0
kubeVersion: ">=1.32.0-0"
keywords: [gpu, nvidia, scheduler, spark]
