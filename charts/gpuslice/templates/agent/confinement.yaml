{{- $name := printf "%s-agent" (include "gpuslice.fullname" .) -}}
# Whoever takes over one node's agent gains no hold on any other node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list $ "agent") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes/status, pods/status, events]}
    - {apiGroups: [gpuslice.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpunodes, gpunodes/status]}
    - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
  - name: by-the-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  - {name: resource, expression: request.resource.resource}
  - {name: after, expression: dyn(object)}
  - {name: before, expression: "dyn(oldObject == null ? object : oldObject)"}
  # The one part of a node's or a pod's status that the agent may change.
  - name: open
    expression: "variables.resource == 'nodes' ? ['capacity', 'allocatable'] : ['conditions']"
  validations:
  - expression: variables.node != ''
    reason: Forbidden
    message: the node agent's token names no node; use the token that the kubelet gives its pod
  - expression: >-
      variables.resource == 'pods' ? variables.before.spec.?nodeName.orValue('') == variables.node :
      variables.resource == 'events' ? [variables.before, variables.after].all(e, e.?source.?host.orValue('') == variables.node) :
      variables.after.metadata.name == (variables.resource == 'leases' ? 'gpuslice-agent.' : '') + variables.node
    reason: Forbidden
    messageExpression: "'the node agent of ' + variables.node + ' may write only what belongs to that node'"
  - expression: >-
      !(variables.resource in ['nodes', 'pods']) ||
      ['labels', 'annotations', 'finalizers', 'ownerReferences'].all(field, variables.after.metadata[?field] == variables.before.metadata[?field]) &&
      [variables.before, variables.after].all(o, o.status.all(field,
        field in variables.open || variables.after.status[?field] == variables.before.status[?field]))
    reason: Forbidden
    message: the node agent may change only a node's resources and a pod's conditions
  - expression: >-
      variables.resource != 'nodes' ||
      variables.open.all(list, [variables.before, variables.after].all(o, o.status[?list].orValue({}).all(name,
        name.startsWith('gpuslice.dev/') || variables.after.status[?list][?name] == variables.before.status[?list][?name])))
    reason: Forbidden
    message: the node agent may change only the resources under gpuslice.dev
  - expression: >-
      variables.resource != 'pods' ||
      variables.after.status.?conditions.orValue([]).filter(c, !c.type.startsWith('gpuslice.dev/')) ==
      variables.before.status.?conditions.orValue([]).filter(c, !c.type.startsWith('gpuslice.dev/'))
    reason: Forbidden
    message: the node agent may change only the conditions under gpuslice.dev
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" (list $ "agent") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
