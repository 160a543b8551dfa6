{{- $name := printf "%s-cleanup" (include "gpuslice.fullname" .) -}}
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
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" (list $ "cleanup") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      # It needs no GPU, and runs where the webhook did.
      nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") .Values.webhook.nodeSelector) }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: cleanup
        {{- include "gpuslice.image" (list $ "agent") | nindent 8 }}
        args: [--clean-up]
        resources:
          requests: {cpu: 10m, memory: 64Mi}
          limits: {memory: 256Mi}
        {{- include "gpuslice.restricted" . | nindent 8 }}
