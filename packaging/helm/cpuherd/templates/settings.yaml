{{- if hasKey .Values.settings "kubernetes" }}
{{- fail "settings.kubernetes comes from the values mode, whenUnplaceable and annotationNamespaces; set those" }}
{{- end -}}
# cpuherd follows this file as it changes, so new settings restart nothing.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cpuherd.metadata" . | nindent 2 }}
data:
  config.yaml: |
    kubernetes:
      {{- pick .Values "mode" "whenUnplaceable" "annotationNamespaces" | toYaml | nindent 6 }}
    {{- with .Values.settings }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
