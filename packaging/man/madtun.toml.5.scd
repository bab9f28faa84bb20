madtun.toml(5)

# NAME

madtun.toml - the ports and VFs of madtund

# DESCRIPTION

_/etc/madtun/madtun.toml_ is a TOML file with a *[port.*_NAME_*]* table for each physical port and a
*[vf.*_NAME_*]* table for each VF. Every key is optional. With no port table, a port of the link
layer that the VFs need is used.

*madtund --check* reports every error in the file, and *systemctl reload madtund* applies it.

The page _configuration.md_, in _share/doc/madtun/docs/reference_ under the installation's prefix, describes
each key's syntax.

# KEYS

Each is shown with its default, if it has one.

@KEYS@

# EXAMPLE

@EXAMPLE@

# SEE ALSO

*madtun*(1), *madtund*(8)
