{{/*
Renders a CA in the Secret <prefix>ca, and a certificate signed by that CA in the Secret <prefix>tls. An upgrade reuses
both. The certificate is reissued only when `names` or `ips` change, and by the same CA, so that clients still trust it.
Takes a dict with the keys root, prefix, names and ips.
*/}}
{{- define "tailrace.certificate" -}}
{{- $namePrefix := print (include "tailrace.name" .root) "-" .prefix }}
{{- $ca := dict }}
{{- with lookup "v1" "Secret" .root.Release.Namespace (print $namePrefix "ca") }}
{{- $ca = buildCustomCert (get .data "tls.crt") (get .data "tls.key") }}
{{- else }}
{{- $ca = genCA (print $namePrefix "ca") 3650 }}
{{- end }}
{{- $checksum := list $ca.Cert .names .ips | toJson | sha256sum }}
{{- $existingSecret := lookup "v1" "Secret" .root.Release.Namespace (print $namePrefix "tls") }}
{{- $data := $existingSecret.data }}
{{- if ne $checksum (dig "metadata" "annotations" "checksum/issued-for" "" $existingSecret) }}
{{- $certificate := genSignedCert (print $namePrefix "tls") .ips .names 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "tailrace.metadata" (list .root "" (print .prefix "ca")) | nindent 2 }}
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "tailrace.metadata" (list .root "" (print .prefix "tls")) | nindent 2 }}
  annotations:
    checksum/issued-for: {{ quote $checksum }}
data: {{- toYaml $data | nindent 2 }}
{{- end -}}
