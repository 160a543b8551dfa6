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
    # A Binding is no update, so the extender can write its first record.
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  # The API server converts both pods anew for each stage of each policy. This spares most updates all stages but one.
  matchConditions:
  - name: new-annotations
    expression: object.metadata.?annotations != oldObject.metadata.?annotations
  variables:
  - {name: now, expression: "object.metadata.?annotations.orValue({})"}
  - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  - name: edited
    expression: >-
      (variables.now.filter(key, !(key in variables.before) || variables.before[key] != variables.now[key]) +
      variables.before.filter(key, !(key in variables.now))).filter(key,
      key.matches('^gpuslice[.]dev/(limits|allocation|changes)$|^(devices|qualified-devices|memory-mib|memory-fraction)[.]gpuslice[.]dev/') ||
      'gpuslice.dev/limits' in variables.before && key.matches('^nvidia[.]cdi[.]k8s[.]io/'))
  - {name: status, expression: "request.?subResource.orValue('') != ''"}
  - {name: resize, expression: {{ include "gpuslice.cel.isResize" . | quote }}}
  # The entry that fails closed then checks the whole record.
  - name: checkedByWebhook
    expression: >-
      variables.resize && !variables.status && has(oldObject.spec.nodeName) &&
      !{{ include "gpuslice.cel.leftAlone" . }}
  # Whoever may bind a pod can write these records anyway. The field manager keeps an admin from doing so by mistake.
  - name: byExtender
    expression: >-
      variables.status && request.options.?fieldManager.orValue('') == 'gpuslice-extender' &&
      authorizer.group('').resource('pods').subresource('binding').namespace(request.namespace).name(request.name).check('create').allowed()
  - name: forbidden
    expression: >-
      variables.edited.filter(key, key == 'gpuslice.dev/limits' ? !variables.checkedByWebhook :
      !(key.matches('^gpuslice[.]dev/allocation$|^memory-(mib|fraction)[.]') && variables.byExtender))
  {{- range $variable, $object := dict "bytesNow" "object" "bytesBefore" "oldObject" }}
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
  - expression: size(variables.forbidden) == 0
    reason: Forbidden
    # This stands in where the next would need the authorizer, which a message cannot ask.
    message: the annotation is kept by gpuslice and cannot be edited
    messageExpression: >-
      'the annotation ' + variables.forbidden[0] + ' is kept by gpuslice and cannot be edited: to change a share, use kubectl gpuslice resize'
  - expression: >-
      !('gpuslice.dev/limits' in variables.before) ||
      ['gpuslice.dev/gang', 'gpuslice.dev/gang-size', 'gpuslice.dev/borrow'].all(key, variables.now[?key] == variables.before[?key])
    reason: Forbidden
    message: a pod's gang, and whether it borrows, cannot be changed; create the pod again
  - expression: "!variables.resize || !variables.status"
    reason: Forbidden
    message: the annotation gpuslice.dev/resize cannot be edited through a pod's status, where policy is not checked
  # The API server stores a Binding of any size, and then refuses every write to a pod whose annotations
  # have passed 256 KiB. The webhook leaves room for the extender's, and this keeps an update from using it.
  - expression: >-
      !(object.spec.?schedulerName.orValue('') in ['gpuslice', 'gpuslice-spread']) ||
      variables.bytesNow + variables.room <= 262144 || variables.bytesNow <= variables.bytesBefore
    reason: Invalid
    messageExpression: >-
      "with the " + string(variables.room) + " bytes that gpuslice needs for its records, the annotations would pass Kubernetes' limit of 256 KiB: shorten them"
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
  matchConditions:
  - name: new-annotations
    expression: oldObject == null || object.metadata.?annotations != oldObject.metadata.?annotations
  variables:
  - name: keys
    expression: >-
      ['gpu', 'memory', 'compute', 'cards', 'container', 'models', 'exclude-models', 'prefer-models', 'same-card', 'card-anti-affinity',
      'memory-headroom', 'movable']
      .map(name, 'gpuslice.dev/' + name)
  validations:
  - expression: >-
      oldObject == null || variables.keys.all(key, object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
    message: a pod's request is read when it is created, so this edit has no effect; to change its share, use kubectl gpuslice resize
  - expression: >-
      oldObject != null || !{{ include "gpuslice.cel.leftAlone" . }} ||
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
