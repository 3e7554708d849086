apiVersion: v2
name: sandfleet
description: Workers that run the code of AI agents in sandboxes, and their gateway
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
