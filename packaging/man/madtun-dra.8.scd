madtun-dra(8)

# NAME

madtun-dra - give VFs to Kubernetes ResourceClaims

# SYNOPSIS

@DRA_HELP@

# DESCRIPTION

*madtun-dra* is the Dynamic Resource Allocation driver *madtun*. It offers the scheduler a device for
each GUID slot of the node's active InfiniBand ports, and further ones that share a port's GUID.

Before a pod starts, it has *madtund* add a VF for each device of its claim, whose name starts with *k8s-*_UID_,
and writes a CDI spec for each. A VF's keys are those that the ConfigMap of the claim's DeviceClass has for the claim's namespace. A refusal
appears in the pod's events. A VF is deleted when the last pod of the claim has terminated, unless it is suspended.

It logs to standard error. SIGTERM and SIGINT stop it, and running pods keep their VFs.

# FILES

_/usr/share/madtun-dra/build-image_
	Builds the driver's image.

_/usr/share/madtun-dra/manifests_
	The DaemonSet with its RBAC rules, example classes and an example pod.

_/var/lib/madtun-dra_
	The driver's lock, and the DaemonSet's copy of the guest library.

_/usr/share/doc/madtun/docs/guide/kubernetes.md_
	The setup guide.

# EXIT STATUS

0 after an orderly stop, 1 on failure, 2 for a usage error.

# SEE ALSO

*madtun*(1), *madtun.toml*(5), *madtund*(8)
