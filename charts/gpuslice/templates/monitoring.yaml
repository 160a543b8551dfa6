{{- $name := include "gpuslice.fullname" . -}}
{{- define "gpuslice.monitoringMetadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{ include "gpuslice.labels" (list $root "monitoring" $root.Values.monitoring.labels (index . 1)) | fromYaml | toJson }}
{{- end -}}

{{- if .Values.monitoring.serviceMonitors }}
{{- range $component := list "webhook" "scheduler" "agent" }}
{{- $job := dict "gpuslice.dev/job" (printf "gpuslice-%s" $component) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuslice.monitoringMetadata" (list $ $job (printf "%s-%s-metrics" $name $component)) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "gpuslice.selector" (list $ $component) | nindent 4 }}
  ports:
  - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpuslice.monitoringMetadata" (list $ dict (printf "%s-%s" $name $component)) | nindent 2 }}
spec:
  jobLabel: gpuslice.dev/job
  selector:
    matchLabels: {{ toJson $job }}
  endpoints:
  - port: metrics
    # An agent's namespace, pod and container labels name the workload, not the agent.
    honorLabels: true
    relabelings:
    - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuslice.monitoringMetadata" (list $ dict $name) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuslice.monitoringMetadata" (list $ (dict "grafana_dashboard" "1") (printf "%s-dashboard" $name)) | nindent 2 }}
data:
  gpuslice.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
