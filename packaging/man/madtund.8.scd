madtund(8)

# NAME

madtund - share a port's InfiniBand and RoCE management datagrams among guests

# SYNOPSIS

@SERVICE_HELP@

# DESCRIPTION

*madtund* owns a port's management datagrams (MADs) and gives each guest a VF: a virtual port with
its own GUID, P_Key table and VLAN. A MAD that no rule allows is refused. It carries management traffic
only, and does not police RDMA.

It logs to standard error. Guest errors are limited to ten lines a minute; *madtun trace* shows
every refused MAD.

# UNITS

*madtund.service*
	Runs the service in a sandbox, as the user *madtun*, and restarts it if it fails or hangs.
	A reload applies only the differences; with an invalid file it fails and changes nothing.

*madtun-pci.service*
	Runs *madtun pci apply* once the service has started.

*madtun-libvirt.service*
	Deletes the VFs of libvirt domains that stopped while the service was down.

*madtun-cdi.service* keeps the CDI spec _/run/cdi/madtun.json_ current, for container runtimes.

*madtun-metrics.timer*
	Writes _/var/lib/prometheus/node-exporter/madtun.prom_ every 15 seconds.

# SIGNALS

SIGHUP reloads the configuration. SIGTERM and SIGINT stop the service.

# FILES

_/etc/madtun/madtun.toml_
	The configuration.

_/run/madtun_
	The sockets of operators, monitors and owners, the leases of *madtun run*, the history for *madtun trace*, and a directory with a socket for each VF.

_/var/lib/madtun_
	Persistent state: the stored VFs and each VF's GUID, port and suspension in
	_vfs.json_ and its copy _vfs.json.backup_, and registrations and connections in the SQLite database _state.db_.

# EXIT STATUS

0 after an orderly stop or a passed check, 1 on failure, 2 for a usage error.

# SEE ALSO

*madtun*(1), *madtun.toml*(5)
