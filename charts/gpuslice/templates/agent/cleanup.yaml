{{- $fullname := include "gpuslice.fullname" . -}}
{{- $name := printf "%s-cleanup" $fullname -}}
{{- /* `helm template` prints hooks too, so kubectl may apply all this beside running agents. The Job then does nothing. */ -}}
{{- define "gpuslice.cleanupHook" -}}
annotations:
  # After the agents have lost their rights, or they would publish it all again.
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" (list $ "cleanup") | nindent 2 }}
  {{- include "gpuslice.cleanupHook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list $ "cleanup") | nindent 4 }}
  {{- include "gpuslice.cleanupHook" 0 | nindent 2 }}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [list]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [gpuslice.dev], resources: [gpunodes], verbs: [deletecollection]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $fullname }}-scheduler, {{ $fullname }}-extender], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list $ "cleanup") | nindent 4 }}
  {{- include "gpuslice.cleanupHook" 0 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
- {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpuslice.metadata" (list $ "cleanup") | nindent 2 }}
  {{- include "gpuslice.cleanupHook" 1 | nindent 2 }}
spec:
  backoffLimit: 3
  activeDeadlineSeconds: 240
  # A Job cannot be edited, so one that kubectl applied must not stay in the way of the next version's.
  ttlSecondsAfterFinished: 120
  template:
    metadata:
      {{- include "gpuslice.podMetadata" (list $ "cleanup" .Values.webhook dict) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      # It needs no GPU, and runs where the webhook did.
      {{- include "gpuslice.placement" (list .Values.webhook (dict "kubernetes.io/os" "linux")) | nindent 6 }}
      {{- include "gpuslice.restrictedPod" . | nindent 6 }}
      containers:
      - name: cleanup
        {{- include "gpuslice.image" (list $ "agent") | nindent 8 }}
        args: [--clean-up, "--release={{ .Release.Namespace }}/{{ $fullname }}"]
        resources:
          requests: {cpu: 10m, memory: 64Mi}
          limits: {memory: 256Mi}
        {{- include "gpuslice.restricted" . | nindent 8 }}
