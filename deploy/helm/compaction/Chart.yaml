apiVersion: v2
name: compaction
description: Explicit context compaction, with exact traces, for RL on LLM agents
type: application
version: 0.1.0
appVersion: 0.1.0.dev0
# gRPC probes are stable from 1.27.
kubeVersion: ">=1.27.0-0"
