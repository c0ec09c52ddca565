apiVersion: v2
name: rolltap
description: Exact RL rollouts through a gRPC router, with their activations in ClickHouse
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # for preStop's sleep
