#include "cli/command.hpp"
#include "cli/table.hpp"
#include "cli/trace/record_text.hpp"
#include "history/query.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/text.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Formats an address and a port as ss does.
std::string format_endpoint(const std::optional<Gid>& gid, const std::string& port) {
  if (!gid) return "*:" + port;
  return is_ipv4(*gid) ? std::format("{}:{}", to_string(*gid), port)
                       : std::format("[{}]:{}", to_string(*gid), port);
}

// If the service ID is not a port number, it is printed as the server's port.
std::string format_port(std::optional<uint16_t> port, bool is_server,
                        const std::string& service_id) {
  if (port) return std::to_string(*port);
  return is_server ? service_id : "*";
}

std::string format_local_endpoint(const ConnectionStatus& row) {
  return format_endpoint(row.local_address ? row.local_address : row.local_gid,
                         format_port(row.local_port, row.role == "passive", row.service_id));
}

std::string format_peer_endpoint(const ConnectionStatus& row) {
  return format_endpoint(row.peer_address ? row.peer_address : row.peer_gid,
                         format_port(row.peer_port, row.role != "passive", row.service_id));
}

void print_connections(const std::vector<ConnectionStatus>& rows, bool is_verbose) {
  std::vector<std::string> headings{"VF",
                                    "ROLE",
                                    "STATE",
                                    "SPACE",
                                    "LOCAL ADDRESS:PORT",
                                    "PEER ADDRESS:PORT",
                                    "LID",
                                    "PKEY",
                                    "VLAN",
                                    "AGE",
                                    "PID",
                                    "UID",
                                    "COMMAND"};
  if (is_verbose) headings.insert(headings.end(), {"GUEST ID", "WIRE ID", "PEER ID"});
  Table table(headings);
  for (const ConnectionStatus& row : rows) {
    table.add(row.vf, row.role, row.state, row.port_space, format_local_endpoint(row),
              format_peer_endpoint(row), row.peer_lid, row.pkey, row.vlan, row.age_seconds, row.pid,
              row.uid, row.command, row.guest_id, row.wire_id, row.peer_id);
  }
  table.print();
}

void print_closed_connections(const ClosedConnectionList& list, bool is_verbose) {
  std::vector<std::string> headings{
      "ENDED", "VF",      "ROLE", "LOCAL ADDRESS:PORT", "PEER ADDRESS:PORT", "AGE", "PID",
      "UID",   "COMMAND", "CAUSE"};
  if (is_verbose) headings.insert(headings.end(), {"GUEST ID", "WIRE ID", "PEER ID"});
  Table table(headings);
  // The text is from the history file, which may be damaged.
  const auto escape_text = [](const std::string& text) { return escape_control_characters(text); };
  for (const ClosedConnection& row : list.connections) {
    const auto time = TraceRecord{.time = row.time}.get_time_since_epoch();
    const std::string time_of_day = format_local_time(time);
    table.add(format_local_date(time) + " " + time_of_day.substr(0, time_of_day.find('.')),
              escape_text(row.vf), escape_text(row.role), format_local_endpoint(row),
              format_peer_endpoint(row), row.age_seconds, row.pid, row.uid,
              row.command.transform(escape_text), escape_text(row.detail), row.guest_id,
              row.wire_id, row.peer_id);
  }
  table.print();
}

// The history file needs no service, but only root may read it.
ClosedConnectionList read_closed_connections(const Invocation& invocation) {
  const std::string vf = invocation.get_text("vf");
  const auto history = MappedHistory::open_file(get_history_path(invocation.runtime_dir));
  if (!history) return invocation.send_request(ClosedConnectionsRequest{vf});
  ClosedConnectionList list = list_closed_connections(history->get_reader(), vf);
  if (!list.has_vf) throw make_unrecorded_vf_failure(vf);
  return list;
}

void print_claims(const ClaimList& list) {
  Table table({"VF", "SPACE", "LOCAL ADDRESS:PORT"});
  for (const ClaimStatus& row : list.claims) {
    table.add(row.vf, row.port_space,
              format_endpoint(row.local_gid, format_port(row.local_port, true, row.service_id)));
  }
  table.print();
}

}  // namespace

int run_connections(const Invocation& invocation) {
  if (invocation.has_option("closed")) {
    if (invocation.has_option("listening")) throw UsageError("--closed conflicts with --listening");
    const ClosedConnectionList list = read_closed_connections(invocation);
    if (!invocation.print_json_if_requested(list))
      print_closed_connections(list, invocation.has_option("verbose"));
    return 0;
  }
  if (invocation.has_option("listening")) {
    return invocation.print_reply(ClaimsRequest{invocation.get_text("vf")}, print_claims);
  }
  std::vector<ConnectionStatus> rows;
  for (std::optional<uint64_t> after = 0; after;) {
    const ConnectionPage page =
        invocation.send_request(ConnectionsRequest{invocation.get_text("vf"), *after});
    rows.append_range(page.connections);
    after = page.more_after;
  }
  if (!invocation.print_json_if_requested({{"connections", rows}}))
    print_connections(rows, invocation.has_option("verbose"));
  return 0;
}

}  // namespace madtun
