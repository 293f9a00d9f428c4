apiVersion: v2
name: kvferry
description: A disaggregated LLM serving cluster for tool-calling agents, on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
