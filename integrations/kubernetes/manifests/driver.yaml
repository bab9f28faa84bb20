# madtun-dra on each node that has the label madtun=true, and the rights that it needs.
apiVersion: v1
kind: Namespace
metadata:
  name: madtun
  labels:
    pod-security.kubernetes.io/enforce: privileged # The driver mounts directories of the node.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: madtun-dra
  namespace: madtun
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: madtun-dra
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  # For the node's UID, with which the node becomes the owner of its slices.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: madtun-dra
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: madtun-dra
subjects:
  - kind: ServiceAccount
    name: madtun-dra
    namespace: madtun
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: madtun-dra
  namespace: madtun
rules:
  # Each class's map of namespaces to VF keys.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  # One for each suspended VF.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: madtun-dra
  namespace: madtun
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: madtun-dra
subjects:
  - kind: ServiceAccount
    name: madtun-dra
    namespace: madtun
---
# A role cannot narrow the right to write slices to those of one driver on one node. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: madtun-dra
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: by-the-driver
      expression: request.userInfo.username == "system:serviceaccount:madtun:madtun-dra"
  variables:
    - name: spec
      expression: '(request.operation == "DELETE" ? oldObject : object).spec'
  validations:
    - message: madtun-dra may write only its own node's slices of the driver madtun
      expression: >-
        variables.spec.driver == "madtun" &&
        variables.spec.pool.name == variables.spec.?nodeName.orValue("") &&
        variables.spec.pool.name in
        request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: madtun-dra
spec:
  policyName: madtun-dra
  validationActions: [Deny]
---
# The scheduler allocates a device before the driver can refuse the claim, so pending pods of an
# unlisted namespace could hold every GUID slot. This policy rejects such a claim at creation.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: madtun-namespaces
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims]
        operations: [CREATE]
  variables:
    - name: names_the_class
      expression: >-
        object.spec.?devices.?requests.orValue([]).exists(one,
          one.?exactly.?deviceClassName.orValue("") == params.metadata.name ||
          one.?firstAvailable.orValue([]).exists(sub, sub.deviceClassName == params.metadata.name))
  validations:
    - messageExpression: '"the DeviceClass does not allow namespace " + request.namespace'
      expression: '!variables.names_the_class || request.namespace in params.?data.orValue({})'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: madtun-namespaces
spec:
  policyName: madtun-namespaces
  paramRef: {namespace: madtun, selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# The scheduler copies a class's parameters into each claim, where its tenant can read them. So this
# policy rejects a claim whose class lists namespaces itself. It also requires the class's ConfigMap
# to have the class's name, by which the policy above finds it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: madtun-claims
spec:
  paramKind: {apiVersion: resource.k8s.io/v1, kind: DeviceClass}
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims]
        operations: [CREATE]
  variables:
    - name: names_the_class
      expression: >-
        object.spec.?devices.?requests.orValue([]).exists(one,
          one.?exactly.?deviceClassName.orValue("") == params.metadata.name ||
          one.?firstAvailable.orValue([]).exists(sub, sub.deviceClassName == params.metadata.name))
  validations:
    - message: the DeviceClass must set configMap to its own name, and must not set namespaces
      expression: >-
        !variables.names_the_class || params.spec.?config.orValue([]).all(one,
          one.?opaque.?driver.orValue("") != "madtun" ||
          !has(one.opaque.parameters.namespaces) &&
          one.opaque.parameters.?configMap.orValue("") == params.metadata.name)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: madtun-claims
spec:
  policyName: madtun-claims
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: madtun-dra
  namespace: madtun
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: madtun-dra
  template:
    metadata:
      labels:
        app.kubernetes.io/name: madtun-dra
    spec:
      serviceAccountName: madtun-dra
      nodeSelector:
        madtun: "true"
      # A pod with a VF can neither start nor finish without the driver.
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: driver
          image: localhost/madtun-dra:0.3.0
          args: [--node=$(NODE), --copy-library-to=/node]
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The control socket belongs to the user madtun.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
          # The first of these must have the same path here as on the node, since CDI specs name it.
          volumeMounts:
            - {name: madtund, mountPath: /run/madtun, readOnly: true}
            - {name: guest-library, mountPath: /node}
            - {name: claims, mountPath: /var/lib/madtun-dra/claims}
            - {name: cdi, mountPath: /run/cdi}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
      volumes:
        - name: madtund
          hostPath: {path: /run/madtun, type: Directory}
        - name: guest-library
          hostPath: {path: /var/lib/madtun-dra/lib, type: DirectoryOrCreate}
        - name: claims
          hostPath: {path: /var/lib/madtun-dra/claims, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
