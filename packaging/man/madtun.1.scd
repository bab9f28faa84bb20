madtun(1)

# NAME

madtun - manage and debug virtual InfiniBand and RoCE management ports

# SYNOPSIS

*madtun* [_COMMAND_] [_OPTION_...]

# DESCRIPTION

*madtun* is the client of *madtund*(8), which gives each guest a VF: a virtual port with its own GUID, P_Key
table and VLAN. With no command, it prints the status.

# COMMANDS

@COMMANDS@

# REPORTING BUGS

Attach the output of *madtun doctor --probe*. It registers an alias GUID on each InfiniBand port, checks
that the adapter holds it and that a MAD with a GRH reaches it, and releases it again. The report has
the results, the versions, and each adapter's type and firmware. It has no key, GUID or VF name.

# ENVIRONMENT

*MADTUN_RUNTIME_DIR*
	The service's directory, unless *--runtime-dir* is given. The default is _/run/madtun_.

*MADTUN_SOCKET*
	The sockets of the VFs of a program with _libmadtun-umad.so_ preloaded, separated by colons.
	*madtun exec* sets it.

*MADTUN_TRANSPORT*, *MADTUN_BUSY_POLL_US*, *MADTUN_DEBUG*
	For that library: _shm_, _stream_ or _verbs_; how long it polls before it sleeps; and whether it
	prints why a MAD was refused even when standard error is not a terminal.

# FILES

These are under the installation's prefix. Other programs run them.

_lib/madtun/madtun-cdi-hook_
	A container runtime runs it, as specified by *madtun cdi*, to give the container its VFs in place of the host's devices.

_share/madtun/libvirt-hook_
	libvirt runs it, through a copy of _libvirt-hook-stub_, to add and delete a domain's VF.

# EXIT STATUS

0 on success, 1 on failure, 2 for a usage error. Once *exec* has started its command, that command's.

# SEE ALSO

*madtun.toml*(5), *madtund*(8), *madtun-agent*(8), and the manual in _share/doc/madtun_ under the installation's prefix.
