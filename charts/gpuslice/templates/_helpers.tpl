{{- define "gpuslice.fullname" -}}
{{- contains "gpuslice" .Release.Name | ternary .Release.Name (printf "%s-gpuslice" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "gpuslice.selector" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "gpuslice.labels" -}}
{{ include "gpuslice.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* The name, namespace and labels of a component's namespaced object. Takes (list $ COMPONENT). */}}
{{- define "gpuslice.metadata" -}}
name: {{ include "gpuslice.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpuslice.labels" . | nindent 2 }}
{{- end -}}

{{/* A container's image and pull policy. Takes (list $ PROGRAM). */}}
{{- define "gpuslice.image" -}}
{{- $root := first . -}}
image: {{ printf "%s/gpuslice-%s:%s" $root.Values.image.registry (last .) ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
{{- end -}}

{{/* The pod fields that the webhook and the scheduler have in common. Takes (list $ COMPONENT). */}}
{{- define "gpuslice.controlPod" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
serviceAccountName: {{ include "gpuslice.fullname" $root }}-{{ last . }}
priorityClassName: {{ $values.priorityClassName | quote }}
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") $values.nodeSelector) }}
tolerations: {{ toJson $values.tolerations }}
topologySpreadConstraints:
- maxSkew: 1
  topologyKey: kubernetes.io/hostname
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels:
      {{- include "gpuslice.selector" . | nindent 6 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* A container's part of restricted pod security. */}}
{{- define "gpuslice.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* A component's disruption budget. Takes (list $ COMPONENT). */}}
{{- define "gpuslice.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpuslice.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpuslice.selector" . | nindent 6 }}
{{- end -}}
