apiVersion: v2
name: changeover
description: Starts the replacement first when a node is drained, and holds rollouts and evictions to one floor.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
