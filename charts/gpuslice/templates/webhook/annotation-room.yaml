{{- $name := printf "%s-annotation-room" (include "gpuslice.fullname" .) -}}
# The API server stores a Binding of any size, and then refuses every write to a pod whose annotations
# have passed 256 KiB. The webhook leaves room for the extender's, and this keeps an update from using it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list . "webhook") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  matchConditions:
  - name: placed-by-gpuslice
    expression: object.spec.?schedulerName.orValue('') in ['gpuslice', 'gpuslice-spread']
  - name: new-annotations
    expression: object.metadata.?annotations != oldObject.metadata.?annotations
  variables:
  {{- range $variable, $object := dict "now" "object" "before" "oldObject" }}
  # The extender's own timestamp is part of the room.
  - name: {{ $variable }}
    expression: >-
      {{ $object }}.metadata.?annotations.orValue({}).map(key,
      key != 'gpuslice.dev/woken' || size(bytes(string({{ $object }}.metadata.annotations[key]))) > 64,
      size(key) + size(bytes(string({{ $object }}.metadata.annotations[key])))).sum()
  {{- end }}
  # This is share.Limits.ReservedAnnotationBytes, counted from the resources that admission wrote.
  - name: room
    expression: >-
      256 + (has(object.spec.nodeName) ? 0 : (object.spec.?initContainers.orValue([]) + object.spec.containers)
      .map(c, c.?resources.?limits.orValue({}))
      .map(limits, limits.exists(name, name.startsWith('gpuslice.dev/')), 512 + 256 * int(limits[?'gpuslice.dev/cards'].orValue('1'))).sum())
  validations:
  - expression: variables.now + variables.room <= 262144 || variables.now <= variables.before
    reason: Invalid
    messageExpression: >-
      "with the " + string(variables.room) + " bytes that gpuslice needs for its records, the annotations would pass Kubernetes' limit of 256 KiB: shorten them"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list . "webhook") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
