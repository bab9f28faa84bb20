# The administrator's classes. Each has a ConfigMap of the same name, which tenants cannot read, and
# which maps namespaces to VF keys in JSON. Any other namespace is refused.
#
# A VF with a GUID of its own, which takes one of the port's few GUID slots.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: madtun
spec:
  selectors:
    - cel:
        expression: device.driver == "madtun" && device.attributes["madtun"].type == "alias"
  config:
    - opaque:
        driver: madtun
        parameters:
          configMap: madtun
          defaults:
            rate: 1000
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: madtun
  namespace: madtun
data:
  blue: '{"pkeys": ["0x8010"]}'
  red: '{"pkeys": ["0x8020"]}'
---
# A VF that shares the port's GUID, for pods that only query and subscribe.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: madtun-shared
spec:
  selectors:
    - cel:
        expression: device.driver == "madtun" && device.attributes["madtun"].type == "shared"
  config:
    - opaque:
        driver: madtun
        parameters:
          configMap: madtun-shared
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: madtun-shared
  namespace: madtun
data:
  blue: '{"pkeys": ["0x8010"]}'
