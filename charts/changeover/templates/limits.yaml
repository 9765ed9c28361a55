# To RBAC, patching a pod's owners is the same right as patching its image. This tells them apart.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ .Release.Name }}}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: by-changeover
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}'
    {{- if not .Values.guardOnly }}
    - name: not-its-own-pods
      expression: request.namespace != '{{ .Values.appsNamespace }}'
    {{- end }}
  validations:
    - message: changeover may not change a pod's spec or labels
      expression: >-
        request.operation != 'UPDATE' ||
        (object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels)
    - message: changeover may delete pods only in guarded namespaces
      expression: >-
        request.operation != 'DELETE' ||
        namespaceObject.metadata.?labels[?'changeover/guard'].orValue('') == 'enabled'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}}
spec:
  policyName: {{ .Release.Name }}
  validationActions: [Deny]
