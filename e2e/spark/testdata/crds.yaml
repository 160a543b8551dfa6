# The least of Apache's API that gpuslice touches.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sparkapplications.spark.apache.org}
spec:
  group: spark.apache.org
  scope: Namespaced
  names: {kind: SparkApplication, plural: sparkapplications}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              mainClass: {type: string}
              jars: {type: string}
              runtimeVersions: {type: object, additionalProperties: {type: string}}
              sparkConf: {type: object, additionalProperties: {type: string}}
              driverSpec: &role
                type: object
                properties:
                  podTemplateSpec: {type: object, x-kubernetes-preserve-unknown-fields: true}
              executorSpec: *role
---
# A vendor's copy of kubeflow's API, from before roles had a template.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sparkapplications.sparkoperator.example.com}
spec:
  group: sparkoperator.example.com
  scope: Namespaced
  names: {kind: SparkApplication, plural: sparkapplications}
  versions:
  - name: v1beta2
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              sparkVersion: {type: string}
              executor:
                type: object
                properties:
                  annotations: {type: object, additionalProperties: {type: string}}
                  gpu: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  tolerations: {x-kubernetes-preserve-unknown-fields: true}
