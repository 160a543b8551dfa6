{{- $component := list . "scheduler" -}}
{{- $name := printf "%s-scheduler" (include "gpuslice.fullname" .) -}}
{{- /* No image has a vendor's suffix, as in v1.34.3-gke.1. Argo CD gives no patch number, which then reads as 0. */ -}}
{{- $version := regexFind "[0-9]+([.][0-9]+){1,2}" .Capabilities.KubeVersion.Version | semver -}}
{{- $tag := .Values.scheduler.image.tag | default (printf "v%d.%d.%d" $version.Major $version.Minor $version.Patch) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" $component | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels:
      {{- include "gpuslice.selector" $component | nindent 6 }}
  template:
    metadata:
      {{- $checksum := dict "checksum/config" (include "gpuslice.schedulerConfiguration" . | sha256sum) }}
      {{- include "gpuslice.podMetadata" (list . "scheduler" .Values.scheduler $checksum) | nindent 6 }}
    spec:
      {{- include "gpuslice.pod" $component | nindent 6 }}
      {{- include "gpuslice.restrictedPod" . | nindent 6 }}
      containers:
      - name: kube-scheduler
        image: {{ list (printf "%s:%s" .Values.scheduler.image.repository $tag) .Values.scheduler.image.digest | compact | join "@" | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        command: [kube-scheduler]
        args:
        - --config=/etc/gpuslice/config.yaml
        - --authentication-skip-lookup
        # The scheduler overlooks the end of a pod whose anti-affinity kept another out. No write wakes that one, so it waits for this.
        - --pod-max-in-unschedulable-pods-duration=20s
        {{- range .Values.scheduler.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        # By default, collecting garbage takes a sixth of its time.
        - {name: GOGC, value: "300"}
        # A scheduler is of no use without its extender. These two probes ask
        # the extender, so that such a scheduler stops and gives up the lease.
        startupProbe:
          httpGet: {path: /readyz, port: 8081}
          periodSeconds: 1
          failureThreshold: 600
        livenessProbe:
          httpGet: {path: /readyz, port: 8081}
          periodSeconds: 5
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
          periodSeconds: 2
          timeoutSeconds: 5
        resources: {{ toJson .Values.scheduler.resources }}
        {{- include "gpuslice.restricted" . | nindent 8 }}
        volumeMounts:
        - {name: config, mountPath: /etc/gpuslice, readOnly: true}
      - name: extender
        {{- include "gpuslice.image" (list . "extender") | nindent 8 }}
        args:
        - --bind-address=127.0.0.1:{{ .Values.extender.port | int }}
        - --namespace={{ .Release.Namespace }}
        - --lease-name={{ include "gpuslice.fullname" . }}-extender
        - --strategy={{ .Values.extender.strategy }}
        - --lost-card-timeout={{ .Values.extender.lostCardTimeout }}
        - --reserve-after={{ .Values.extender.reserveAfter }}
        {{- if .Values.autoscaling.enabled }}
        - --autoscaling-template={{ include "gpuslice.fullname" . }}-autoscaling
        - --max-stand-ins={{ .Values.autoscaling.maxStandIns | int }}
        - --scale-up-backoff={{ .Values.autoscaling.backoff }}
        {{- end }}
        - --kube-api-qps={{ .Values.scheduler.qps }}
        - --kube-api-burst={{ .Values.scheduler.burst | int }}
        - --metrics-bind-address=:8080
        - --health-probe-bind-address=:8081
        - --zap-log-level={{ .Values.logLevel }}
        {{- range .Values.extender.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: GOGC, value: "300"}
        - name: GOMEMLIMIT
          valueFrom:
            resourceFieldRef: {resource: limits.memory}
        ports:
        - {name: metrics, containerPort: 8080}
        - {name: health, containerPort: 8081}
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
        # A standby is ready too, so a rolling upgrade never waits for a lease.
        readinessProbe:
          httpGet: {path: /readyz, port: health}
          periodSeconds: 2
          timeoutSeconds: 5
        resources: {{ toJson .Values.extender.resources }}
        {{- include "gpuslice.restricted" . | nindent 8 }}
      volumes:
      - name: config
        configMap:
          name: {{ $name }}
---
{{ include "gpuslice.disruptionBudget" $component }}
