{{- $name := include "gpuslice.fullname" . -}}
# The API server enforces these itself, so they hold while the webhook is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-records
  labels:
    {{- include "gpuslice.labels" (list . "webhook") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # A Binding is no update, so the extender can still write its record.
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  variables:
  - {name: now, expression: "object.metadata.?annotations.orValue({})"}
  - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  - name: edited
    expression: >-
      (variables.now.filter(key, !(key in variables.before) || variables.before[key] != variables.now[key]) +
      variables.before.filter(key, !(key in variables.now))).filter(key,
      key.matches('^gpuslice[.]dev/(limits|allocation|changes)$|^(devices|qualified-devices|memory-mib|memory-fraction)[.]gpuslice[.]dev/') ||
      'gpuslice.dev/limits' in variables.before && key.matches('^nvidia[.]cdi[.]k8s[.]io/|^required-plugins[.]noderesource[.]dev(/|$)'))
  validations:
  - expression: size(variables.edited) == 0
    reason: Forbidden
    messageExpression: >-
      'the annotation ' + variables.edited[0] + ' is kept by gpuslice and cannot be edited: to change a share, create the pod again'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-records
  labels:
    {{- include "gpuslice.labels" (list . "webhook") | nindent 4 }}
spec:
  policyName: {{ $name }}-records
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-no-effect
  labels:
    {{- include "gpuslice.labels" (list . "webhook") | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  variables:
  - name: keys
    expression: >-
      ['gpu', 'memory', 'compute', 'cards', 'container', 'models', 'exclude-models', 'prefer-models', 'same-card', 'card-anti-affinity']
      .map(name, 'gpuslice.dev/' + name)
  validations:
  - expression: >-
      oldObject == null || variables.keys.all(key, object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
    message: a pod's share is fixed when it is created, so this edit has no effect
  - expression: >-
      oldObject != null || !(request.namespace in {{ include "gpuslice.webhook.excludedNamespaces" . }}) ||
      object.metadata.?labels[?'gpuslice.dev/stand-in-for'].hasValue() ||
      variables.keys.all(key, !object.metadata.?annotations[?key].hasValue() &&
      object.spec.containers.all(c, !dyn(c).?resources.?limits[?key].hasValue()))
    message: gpuslice leaves this namespace alone, so the pod gets no share
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-no-effect
  labels:
    {{- include "gpuslice.labels" (list . "webhook") | nindent 4 }}
spec:
  policyName: {{ $name }}-no-effect
  validationActions: [Warn]
