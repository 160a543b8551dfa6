{{- define "gpuslice.kueue.selector" -}}
objectSelector:
  matchExpressions:
  - {key: kueue.x-k8s.io/queue-name, operator: Exists}
{{- end -}}

{{- define "gpuslice.kueue.queueChanges" -}}
object.metadata.?labels[?'kueue.x-k8s.io/queue-name'].orValue('') != oldObject.metadata.?labels[?'kueue.x-k8s.io/queue-name'].orValue('')
{{- end -}}

{{- define "gpuslice.kueue.isGPUJob" -}}
{{ include "gpuslice.webhook.isGPUPod" . | replace "object.metadata." "object.spec.template.?metadata." | replace "object.spec.?" "object.spec.template.spec.?" }}
{{- end -}}

{{/* It has no selector, as Kueue may add its label after us, and only an entry that matched the first time is called again. */}}
{{- define "gpuslice.kueue.mutating" -}}
- name: queued-jobs.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/mutate") | nindent 2 }}
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  rules:
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs]}
  matchConditions:
  - name: gpu-job
    expression: {{ include "gpuslice.kueue.isGPUJob" . | quote }}
  - name: new-or-reapplied
    expression: >-
      oldObject == null ||
      'gpuslice.dev/changes' in oldObject.spec.template.?metadata.?annotations.orValue({}) && object.spec.template != oldObject.spec.template
{{- end -}}

{{/* The first fails closed, since a Job that missed its rewrite would go uncounted for good. The second only warns. */}}
{{- define "gpuslice.kueue.validating" -}}
- name: queued-gpu-jobs-need-the-webhook.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/validate") | nindent 2 }}
  {{- include "gpuslice.kueue.selector" . | nindent 2 }}
  failurePolicy: Fail
  rules:
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
  matchConditions:
  - name: gpu-job
    expression: {{ include "gpuslice.kueue.isGPUJob" . | quote }}
- name: queued-workloads.gpuslice.dev
  {{- include "gpuslice.webhook.entry" (list . "/validate") | nindent 2 }}
  {{- include "gpuslice.kueue.selector" . | nindent 2 }}
  failurePolicy: Ignore
  rules:
  - apiGroups: [jobset.x-k8s.io, kubeflow.org, leaderworkerset.x-k8s.io, ray.io, trainer.kubeflow.org, workload.codeflare.dev]
    apiVersions: ["*"]
    operations: [CREATE, UPDATE]
    resources: ["*"]
  matchConditions:
  - name: new-spec-or-queue
    expression: oldObject == null || object.?spec != oldObject.?spec || {{ include "gpuslice.kueue.queueChanges" . }}
{{- end -}}
