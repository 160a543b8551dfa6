apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "gpuslice.webhook.configurationMetadata" . | nindent 2 }}
webhooks:
# It sees every pod, as another webhook may add the GPU after us, and only an
# entry that matched the first time is called again. So it has to fail open.
- name: pods.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/mutate") | nindent 2 }}
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  matchConditions:
  - {{ include "gpuslice.webhook.notMirror" . | nindent 4 | trim }}
  # Applying a pod's manifest again brings back what admission replaced.
  - name: new-reapplied-or-resized
    expression: >-
      oldObject == null || request.?subResource.orValue('') != '' ||
      {{ include "gpuslice.webhook.isResize" . }} ||
      'gpuslice.dev/changes' in oldObject.metadata.?annotations.orValue({}) && object.spec != oldObject.spec
{{ include "gpuslice.kueue.mutating" . }}
{{ include "gpuslice.spark.mutating" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "gpuslice.webhook.configurationMetadata" . | nindent 2 }}
webhooks:
# It fails closed, for GPU pods only. Its name is what their owners read while the webhook is down.
- name: gpu-pods-need-the-webhook.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/validate") | nindent 2 }}
  failurePolicy: Fail
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  matchConditions:
  - {{ include "gpuslice.webhook.notMirror" . | nindent 4 | trim }}
  - name: gpu-pod
    expression: {{ include "gpuslice.webhook.isGPUPod" . | quote }}
{{ include "gpuslice.kueue.validating" . }}
- name: resizes-need-the-webhook.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/validate-resize") | nindent 2 }}
  failurePolicy: Fail
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
  - name: resize
    expression: {{ include "gpuslice.webhook.isResize" . | quote }}
# The others only bring a pod's answer forward, so they fail open.
- name: workloads.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/validate") | nindent 2 }}
  failurePolicy: Ignore
  rules:
  - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, replicasets]}
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  matchConditions:
  - name: new-template-or-queue
    expression: >-
      oldObject == null || {{ include "gpuslice.kueue.queueChanges" . }} ||
      (has(object.spec.jobTemplate)
      ? object.spec.jobTemplate != oldObject.spec.jobTemplate
      : object.spec.template != oldObject.spec.template)
- name: policies.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/validate") | nindent 2 }}
  failurePolicy: Ignore
  rules:
  - {apiGroups: [gpuslice.dev], apiVersions: [v1alpha1], operations: [CREATE, UPDATE], resources: [gpupolicies]}
