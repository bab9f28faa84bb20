# shellcheck shell=bash
# The shell of ./run demo --shell.
PS1='(madtun lab) \$ '
HISTFILE=$PWD/history
trap 'jobs -p | xargs -r kill 2>/dev/null' EXIT

hints() {
    cat <<'END'
You are on the hypervisor, with madtund running. Some things to try:

  madtun status
  madtun trace &                            watch every MAD from here on
  madtun exec blue -- saquery --sgid-to-dgid fe80::2:c903:aa00:1-fe80::2:c903:0:401
  madtun exec red -- smpquery nodeinfo 4    refused: a guest may read only its own port
  ibnetdiscover                             outside a VF, a tool has the host's rights
  echo 'Unlink "hyp1"' >"$IBSIM_CONSOLE"    pull the cable; ReLink puts it back

The configuration and the logs are in this directory. Type hints for this list, and exit to stop
the lab and delete the directory.
END
}
hints
