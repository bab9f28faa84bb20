// The command table, from which the dispatch, the help, the manual and the completion are derived.
#include "cli/command.hpp"
#include "cli/guest_process.hpp"
#include "tunnel/protocol.hpp"

namespace madtun {

// These functions are defined in commands/.
using RunFunction = int(const Invocation& invocation);
RunFunction run_status, run_vf_list, run_vf_show, run_vf_add, run_vf_set, run_vf_del, run_vf_wait,
    run_vf_suspend, run_vf_resume, run_vf_export, run_vf_apply, run_reload, run_pci_list,
    run_pci_apply, run_exec, run_cdi, run_trace, run_explain, run_reach, run_doctor, run_stats,
    run_top, run_metrics, run_connections, run_groups, run_ping, run_run, run_env, run_report;
std::vector<Option> make_vf_key_options();
std::vector<Option> make_per_port_key_options();

std::vector<Command> get_commands() {
  std::vector<Option> set_options = make_vf_key_options();
  set_options.push_back({"unset", "KEY,...", "reset these keys to their defaults"});
  const OptionParser parse_count = make_number_parser(), parse_seconds = make_duration_parser(),
                     parse_address = parse_gid_argument;
  const Option no_namespace{kNoNamespaceOption, "",
                            "only set variables: sysfs and /dev keep the host's devices"};
  std::vector<Option> run_options{
      no_namespace,
      {"name", "PREFIX", "name the VFs PREFIX-PORT (default: run- and a random number)"},
      {"timeout", "SECONDS", "the maximum time to wait for the SA", parse_seconds, "30"}};
  run_options.append_range(make_per_port_key_options());
  // clang-format off
  return {
      {"status", "", "Show the ports and VFs, with the reason for each inactive one",
       "madtun status --json", run_status},
      {"vf list", "", "List the VFs, and where each is defined",
       "madtun vf list --json", run_vf_list},
      {"vf show", "NAME", "Show a VF's configuration as TOML, with the effective values",
       "madtun vf show blue", run_vf_show,
       {{"qemu", "", "print QEMU's arguments for a channel to the VF instead; NAME may be a,b"},
        {"qemu-version", "VERSION",
         "with --qemu: such as 7.2 (default: the version of the QEMU on PATH)"},
        {"libvirt", "", "print that channel as libvirt's XML instead"}}},
      {"vf add", "NAME", "Add a VF to the running service, and store it",
       "madtun vf add green --guid 0x0002c903aa000003 --pkeys 0x8010", run_vf_add,
       make_vf_key_options()},
      {"vf set", "NAME", "Change some keys of a stored VF",
       "madtun vf set green --rate 1000 --unset owner", run_vf_set, set_options},
      {"vf del", "NAME...", "Delete stored VFs, and disconnect their guests",
       "madtun vf del green", run_vf_del,
       {{"if-exists", "", "ignore a name that no VF has"}}},
      {"vf suspend", "NAME", "Block a VF's traffic until it is resumed, and retain its state",
       "madtun vf suspend blue", run_vf_suspend},
      {"vf resume", "NAME", "End a suspension, and restore the VF's groups and services",
       "madtun vf resume blue", run_vf_resume},
      {"vf export", "", "Print the stored VFs as TOML, with all GUIDs and suspensions",
       "madtun vf export > tenants.toml", run_vf_export},
      {"vf apply", "FILE", "Apply a TOML file to the stored VFs atomically; - is stdin",
       "madtun vf apply tenants.toml --prune --dry-run", run_vf_apply,
       {{"dry-run", "", "print the difference, and change nothing"},
        {"prune", "", "also delete the stored VFs that are not in the file, unless they have managed_by"}}},
      {"vf wait", "NAME...", "Wait until VFs are active, or report why they are not",
       "madtun vf wait blue red --timeout 10", run_vf_wait,
       {{"timeout", "SECONDS", "the maximum time to wait", parse_seconds, "30"}}},
      {"reload", "", "Apply the changes in the configuration file",
       "madtun reload", run_reload,
       {{"dry-run", "", "print the difference, and change nothing"}}},
      {"pci list", "", "List the VFs' SR-IOV functions, with their current kernel state",
       "madtun pci list", run_pci_list},
      {"pci apply", "", "As root, set the GUID or VLAN and the link of each SR-IOV function",
       "madtun pci apply --dry-run", run_pci_apply,
       {{"dry-run", "", "only print the steps; does not require root"}}},
      {"exec", "VF[,VF...] -- COMMAND...", "Run an unmodified tool with these VFs as its devices",
       "madtun exec blue -- saquery -p", run_exec, {no_namespace}},
      {"run", "-- COMMAND...", "Run a command with a new VF on each port, which is deleted when it exits",
       "madtun run --port all --pkeys 0x8010 -- ibstat", run_run, run_options},
      {"env", "VF[,VF...]", "Print the variables that exec sets, as commands for a shell",
       "madtun env blue,red", run_env,
       {{"unquoted", "", "do not quote the values, as Slurm requires of a task prolog"}}},
      {"cdi", "", "Print a Container Device Interface spec with a device for each VF",
       "madtun cdi", run_cdi,
       {{"maintain", "FILE", "as root: write the spec to this file, and keep it current"},
        {"mount-dir", "DIR", "for --maintain: a directory of root's for the VFs' bind mounts"}}},
      {"trace", "[CAPTURE]...", "Show each MAD and its verdict, in real time or from the history",
       "madtun trace --vf blue --since 10m --drops --flow", run_trace,
       {{"since", "SECONDS", "show the history of this time, such as 90s, 10m or 12h, and exit",
         make_duration_parser({}, std::chrono::days(365))},
        {"last", "N", "show the last N MADs or flows of the history, and exit", parse_count},
        {"flow", "", "draw each transaction or connection as a sequence diagram"},
        {"vf", "VF", "only this VF, which need not exist yet"},
        {"pid", "PID", "only this guest process", make_number_parser(1, INT32_MAX)},
        {"tid", "TID", "only this transaction, by the guest's TID or the wire's",
         make_number_parser(0)},
        {"connection", "ID", "only this connection, by the guest's, the wire's or the peer's ID",
         make_number_parser(1, UINT32_MAX)},
        {"class", "CLASS", "only this class: smp, sa, pma, cm or a number"},
        {"attribute", "NAME,...", "only these attributes, such as PathRecord or REQ, or numbers"},
        {"peer", "PEER", "only to, from or about this LID, GUID, GID or IP address",
         parse_peer_argument},
        {"reason", "NAME,...", "only MADs refused or dropped for these reasons"},
        {"drops", "", "only refused or dropped MADs; with --flow, only failed flows"},
        {"own", "", "also the service's internal MADs"},
        {"count", "N", "stop after N MADs or flows", parse_count},
        {"verbose,v", "", "decode SA, CM, SMP and PMA payloads"},
        {"payload", "", "in a live trace, keep the private data of CM messages"},
        {"write", "FILE", "write pcapng instead of lines; - is standard output"},
        {"read", "FILE", "print this capture, merged with each CAPTURE; - is standard input"}}},
      {"explain", "[CLASS METHOD ATTRIBUTE]",
       "Show the router's verdict for a VF's MAD, without sending it",
       "madtun explain --vf blue sa get path --dgid fe80::2:c903:0:401", run_explain,
       {{"vf", "VF", "the VF that sends it"},
        {"lid", "LID", "its destination (default: the SM; for SMP and PMA, this port)",
         make_number_parser(0, UINT16_MAX)},
        {"dgid", "GID", "the destination of a path, or the destination in a GRH", parse_address},
        {"sgid", "GID", "the source GID in the payload (default: the VF's)", parse_address},
        {"mgid", "GID", "the multicast group", parse_address},
        {"dst-ip", "ADDRESS", "the destination in a CM request's RDMA-CM header", parse_address},
        {"src-ip", "ADDRESS", "the source in that header (default: the VF's)", parse_address},
        {"pkey", "PKEY", "the P_Key in an SA or CM payload", make_number_parser(1, UINT16_MAX)},
        {"pkey-index", "N", "the index in the VF's P_Key table to send on",
         make_number_parser(0, UINT16_MAX), "0"},
        {"hex", "HEX", "its bytes, instead of a description"},
        {"file", "FILE", "its bytes, raw or in hex; - is standard input"}}},
      {"reach", "VF PEER",
       "Check whether a VF can connect to a LID, GUID, GID or IP address, and explain a failure",
       "madtun reach blue 0x0002c90300000401", run_reach},
      {"doctor", "", "Check the host and each VF, and suggest a fix for each problem",
       "madtun doctor", run_doctor,
       {{"probe", "", "instead, test an alias GUID on each port, and print a bug report"},
        {"root", "DIR", "the directory with the host's sys, dev and etc (default: /)"}}},
      {"report", "FILE.tar.gz", "Write an archive of what a bug report needs, without keys or payload",
       "madtun report report.tar.gz", run_report,
       {{"config", "FILE", "the service's configuration (default: /etc/madtun/madtun.toml)"}}},
      {"stats", "", "Count MADs by VF, class and verdict, and show SA response times",
       "madtun stats --vf blue --watch", run_stats,
       {{"vf", "VF", "only this VF"},
        {"watch", "", "print every second, with the increments"},
        {"count", "N", "with --watch: stop after N updates", parse_count}}},
      {"top", "", "Watch each VF's traffic, refusals, throttling, cost to the SA and quotas",
       "madtun top --sort refused", run_top,
       {{"sort", "COLUMN", "vf, port, state, mads (default), refused, reason, throttled, cost, "
                           "cache, latency or quota"},
        {"interval", "SECONDS", "the sampling interval", make_duration_parser(10ms), "1"},
        {"count", "N", "stop after N samples (default: 1 with --json or with no terminal)",
         parse_count}}},
      {"metrics", "", "Print the counters and states in Prometheus's text format",
       "madtun metrics | promtool check metrics", run_metrics},
      {"connections", "", "List the VFs' CM connections, with their addresses and ports",
       "madtun connections --vf blue", run_connections,
       {{"vf", "VF", "only this VF's"},
        {"listening,l", "", "list the ports that RDMA-CM programs have bound instead"},
        {"closed", "", "list the connections that have ended instead, with how and why"},
        {"verbose,v", "", "also show the communication ids"}}},
      {"groups", "", "List the VFs' multicast memberships",
       "madtun groups --vf blue", run_groups, {{"vf", "VF", "only this VF's"}}},
      {"ping", "VF", "Check a VF's tunnel for loss, corruption and latency",
       "madtun ping blue --count 1000 --interval 0 --size 4096", run_ping,
       {{"count,c", "N", "messages to send", parse_count, "5"},
        {"size,s", "BYTES", "message size, from 8 to 65536",
         make_number_parser(sizeof(Be64), kMaxMessageFromGuest), "256"},
        {"interval,i", "SECONDS", "between messages; 0 sends a burst", parse_seconds, "1"},
        {"timeout,W", "SECONDS", "after which a message counts as lost", parse_seconds, "5"},
        {"transport", "NAME", "shm, verbs or stream (default: $MADTUN_TRANSPORT, else shm)"}}},
  };
  // clang-format on
}

std::vector<Option> get_all_options(const Command& command) {
  std::vector<Option> options = command.options;
  options.insert(options.end(),
                 {{"json", "", "print JSON"},
                  {"runtime-dir", "DIR",
                   "the service's directory (default: $MADTUN_RUNTIME_DIR, else /run/madtun)"},
                  {"help,h", "", "print this help"}});
  return options;
}

}  // namespace madtun
