madtun-agent(8)

# NAME

madtun-agent - give a virtual machine's programs its VFs

# SYNOPSIS

@AGENT_HELP@

# DESCRIPTION

*madtun-agent* runs in a guest whose virtio-serial ports _madtun.0_, _madtun.1_ and so on the host has connected to VFs of
*madtund*(8). It exposes each VF as an adapter, which the stock InfiniBand tools use with no preload.
It needs the modules *cuse* and *ib_umad*, and is started by *madtun-agent.service*.

It records the guest's multicast memberships, service records and subscriptions, and registers them
again when the guest has migrated or been restored. Either end may restart.

It logs to standard error, with each distinct reason for which the host has refused a MAD.

# FILES

_/dev/infiniband/umad63_
	The first adapter's device; the next is _umad62_. Only root may open them.

_/sys/class/infiniband_, _/sys/class/infiniband_mad_
	These are mounted over, and list the VFs beside the guest's real devices.

_/run/madtun-agent_
	For each VF, the socket for the guest library, and the list of the guest's SA registrations.

# EXIT STATUS

0 after an orderly stop, 1 on failure, 2 for a usage error.

# SEE ALSO

*madtun*(1), *madtund*(8), and _docs/guide/vms.md_ in _share/doc/madtun_ under the installation's prefix.
