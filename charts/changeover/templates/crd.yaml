# It is here, and not under crds/, so that uninstalling deletes it, which gives every held pod back.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: holds.guard.changeover.dev
spec:
  group: guard.changeover.dev
  scope: Namespaced
  names: {kind: Hold, plural: holds, singular: hold}
  versions:
    - name: v1
      served: true
      storage: true
      # A PodDisruptionBudget allows nothing if one of its pods has a controller with no scale.
      subresources:
        scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}
      additionalPrinterColumns:
        - {name: Pod, type: string, jsonPath: .spec.pod}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Keeps a pod in service while its ReplicaSet starts a replacement.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [pod, replicas]
              properties:
                pod: {type: string}
                replicas: {type: integer, minimum: 0, maximum: 0}
            status:
              type: object
              properties:
                replicas: {type: integer}
