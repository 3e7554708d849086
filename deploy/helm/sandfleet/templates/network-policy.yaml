{{- define "sandfleet.inNamespace" -}}
namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}}
{{- end }}

{{- define "sandfleet.publicEgress" -}}
- ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
- to:
    - ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson .Values.networkPolicy.privateRanges }}}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $sandboxes := eq .Values.backend "kubernetes" }}
{{- $workers := dict "matchLabels" (include "sandfleet.selector" (dict "top" . "part" "worker") | fromYaml) }}
{{- $peers := dict "worker" $policy.metricsFrom }}
{{- if .Values.gateway.enabled }}
{{- /* Forwarded ports go from a gateway straight to a worker's pod. */}}
{{- $gateways := include "sandfleet.selector" (dict "top" . "part" "gateway") | fromYaml }}
{{- $_ := set $peers "worker" (append $policy.metricsFrom (dict "podSelector" (dict "matchLabels" $gateways))) }}
{{- $_ := set $peers "gateway" (concat $policy.gatewayFrom $policy.metricsFrom) }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
{{- $keda := include "sandfleet.inNamespace" (.Values.autoscaling.kedaNamespace | default "keda") | fromYaml }}
{{- $_ := set $peers "worker" (append $peers.worker $keda) }}
{{- end }}
{{- range $part, $from := $peers }}
{{- $checked := and $sandboxes (eq $part "worker") }}
{{- $pods := dict "top" $ "part" $part }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandfleet.metadata" $pods | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sandfleet.selector" $pods | nindent 6 }}
  policyTypes: [Ingress]
  {{- if or $from $checked }}
  ingress:
    {{- /* A rule with an empty list would admit everyone. */}}
    {{- with $from }}
    - from: {{ toJson . }}
      ports: [{port: 8080}]
    {{- end }}
    {{- if $checked }}
    # Open to every sandbox, so that only a sandbox's own policy can make it fail to get here.
    - from:
        - {{ include "sandfleet.inNamespace" (include "sandfleet.sandboxNamespace" $) }}
      ports: [{port: 8081}]
    {{- end }}
  {{- end }}
{{- end }}
{{- if eq .Values.backend "docker" }}
{{- $engine := dict "top" . "part" "engine" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandfleet.metadata" $engine | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sandfleet.selector" $engine | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {{ toJson $workers }}
      ports: [{port: 2376}]
  egress:
    {{- include "sandfleet.publicEgress" . | nindent 4 }}
    {{- range $policy.engineEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- if $sandboxes }}
{{- $namespace := include "sandfleet.sandboxNamespace" . }}
{{- $peer := include "sandfleet.inNamespace" .Release.Namespace | fromYaml | merge (dict "podSelector" $workers) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandfleet.metadata" (dict "top" . "part" "sandbox" "namespace" $namespace) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep} # Sandboxes outlive an uninstall. It goes with their namespace.
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{{ toJson $peer }}]
      ports: [{port: 17477}]
---
# Sandboxes with a network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandfleet.metadata" (dict "top" . "part" "open" "namespace" $namespace) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {sandfleet.network: open}
  policyTypes: [Egress]
  egress:
    {{- include "sandfleet.publicEgress" . | nindent 4 }}
    {{- range $policy.sandboxEgress }}
    - {{ toJson . }}
    {{- end }}
---
# The pod with which a worker shows that its listener can be reached. It runs no job.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandfleet.metadata" (dict "top" . "part" "check" "namespace" $namespace) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {sandfleet.network: check}
  policyTypes: [Egress]
  egress:
    - to: [{{ toJson $peer }}]
      ports: [{port: 8081}]
{{- end }}
{{- end }}
