{{- $component := list . "webhook" -}}
{{- $name := printf "%s-webhook" (include "gpuslice.fullname" .) -}}
{{- with .Values.webhook.certManager -}}
{{- if not .enabled -}}
# The webhook fills it. It has no data here, so that an upgrade leaves the certificate alone.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "gpuslice.webhook.secretName" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" $component | nindent 4 }}
{{- else -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuslice.metadata" $component | nindent 2 }}
spec:
  secretName: {{ include "gpuslice.webhook.secretName" $ }}
  dnsNames: [{{ $name }}.{{ $.Release.Namespace }}.svc]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ .issuerRef | default (dict "kind" "Issuer" "name" $name) | toJson }}
{{- if not .issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuslice.metadata" $component | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
{{- end }}
