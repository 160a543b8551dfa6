{{- $name := printf "%s-scheduler" (include "gpuslice.fullname" .) -}}
# RBAC has no verb for lifting a gate, so this narrows the right to patch pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list . "scheduler") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
  - name: by-the-extender
    expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $name | quote }}
  # Other webhooks may change a pod during any update, so only a pod that has yet to be scheduled is left open to that.
  # As a validation this would have the API server convert each pod four times, not once.
  - name: changes-more-than-the-gate
    expression: >-
      !(!has(oldObject.spec.nodeName) &&
      object.spec.?schedulingGates.orValue([]) == oldObject.spec.?schedulingGates.orValue([]).filter(gate, gate.name != 'gpuslice.dev/queue') &&
      object.spec.containers.map(c, c.image) == oldObject.spec.containers.map(c, c.image) &&
      object.spec.?initContainers.orValue([]).map(c, c.image) == oldObject.spec.?initContainers.orValue([]).map(c, c.image) ||
      object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
      object.metadata.?annotations == oldObject.metadata.?annotations)
  validations:
  - expression: "false"
    reason: Forbidden
    message: the extender may change a pod only to lift the gate gpuslice.dev/queue
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list . "scheduler") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
