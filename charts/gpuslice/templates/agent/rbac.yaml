{{- $name := printf "%s-agent" (include "gpuslice.fullname" .) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" (list $ "agent") | nindent 2 }}
---
# RBAC cannot say "on its own node". The admission policy of the same name does, for every write.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list $ "agent") | nindent 4 }}
rules:
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes/status, pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [gpuslice.dev], resources: [gpunodes], verbs: [get, list, watch, create]}
- {apiGroups: [gpuslice.dev], resources: [gpunodes/status], verbs: [update]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
{{- with .Values.handOver.runtimeClassName }}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [{{ quote . }}], verbs: [list, watch]}
{{- end }}
{{- if .Values.openShift }}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list $ "agent") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
- {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
# For its heartbeat.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list $ "agent") | nindent 2 }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" (list $ "agent") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
- {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
