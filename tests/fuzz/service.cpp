// The fuzz targets for the service's operator input: files and control requests.
#include <nlohmann/json.hpp>
#include <poll.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <sstream>

#include "daemon/api/control_server.hpp"
#include "daemon/state/state_json.hpp"
#include "mad/text.hpp"
#include "os/files.hpp"
#include "os/unix_socket.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun::fuzz {
namespace {

constexpr size_t kMaxRequests = 4;
constexpr const char* kConfig = R"(runtime_dir = "run"
state_dir = "state"
[vf.blue]
guid = "shared"
)";

// An active port on a fabric that never responds.
class SilentWire : public Wire {
 public:
  int get_fd() const override { return wire_event_.get_fd(); }
  int get_event_fd() const override { return port_event_.get_fd(); }
  std::optional<PortEvent> pop_event() override { return PortEvent{make_test_port()}; }
  bool claim(const Registration& /*registration*/) override { return true; }
  bool arm() override { return true; }
  bool post(const WireAddress& /*address*/, const Mad& /*mad*/, Milliseconds /*timeout*/,
            uint32_t /*sender*/) override {
    return true;
  }
  size_t poll(std::span<WirePacket> /*packets*/) override { return 0; }

 private:
  EventFd wire_event_, port_event_;
};

// Starts a service that runs until the process exits, and returns its directory.
std::string start_service() {
  std::string directory = std::filesystem::absolute("service-XXXXXX");
  require(mkdtemp(directory.data()) != nullptr, "mkdtemp creates the scratch directory");
  std::ofstream(directory + "/madtun.toml") << kConfig;
  static std::promise<void> ready;
  std::thread([directory] {
    EventLoop loop;
    Daemon daemon(loop, directory + "/madtun.toml",
                  {[] { return std::vector{HostPort{{{"silent0"}}}}; },
                   [](const HostPort&) { return std::make_unique<SilentWire>(); }});
    const ControlServer server(loop, daemon);
    daemon.start();
    ready.set_value();
    loop.run();
  }).detach();
  ready.get_future().wait();
  return directory;
}

std::string send_request(const std::string& directory, const std::string& line) {
  const Fd socket = connect_to(get_control_socket_path(directory + "/run"));
  const std::string request = line + '\n';
  require(send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL) == std::ssize(request),
          "send() writes the whole request");
  std::string reply;
  while (reply.find('\n') == std::string::npos) {
    wait_for_events(socket.get(), POLLIN, kNever);
    std::array<char, 4096> buffer{};
    const ssize_t size = recv(socket.get(), buffer.data(), buffer.size(), 0);
    require(size > 0, "every request gets a reply");
    reply.append(buffer.data(), size);
  }
  return reply;
}

// Returns nullopt if `parse` throws an Error, whose message must not be empty.
template <class Error, class Parse>
auto try_parse(Parse parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Error& error) {
    require(*error.what() != 0, "the error message is not empty");
    return std::nullopt;
  }
}

void check_vfs(const Config& config) {
  require(!config.ports.empty(), "there is always a port");
  std::set<std::string> names;
  for (const VfConfig& vf : config.vfs) {
    const std::string& name = vf.policy.name;
    require(names.insert(name).second, "no two VFs have one name");
    require(!name.empty() && name[0] != '.' && name.find('/') == std::string::npos,
            "a VF's name is safe in a path");
    require(std::ranges::count(config.ports, vf.port, &PortConfig::name) == 1, "a VF has a port");
  }
}

}  // namespace

// Each line is a request. Any VFs that they store are then removed, so that inputs are independent.
void fuzz_control(Bytes bytes) {
  static const std::string directory = start_service();
  std::istringstream lines(to_byte_string(bytes));
  size_t count = 0;
  for (std::string line; ++count <= kMaxRequests && std::getline(lines, line);) {
    const std::string reply = send_request(directory, line);
    require(reply.starts_with(R"({"result":)") || reply.starts_with(R"({"error":")"),
            "a reply is a result or an error");
  }
  const std::string path = get_stored_vfs_path(directory + "/state");
  const auto text = read_file(path, kMaxVfsFileSize);
  if (!text || parse_vf_records(*text).stored.empty()) return;
  replace_file(path, format_vf_records({}, {}));
  require(send_request(directory, R"({"command":"reload"})").starts_with(R"({"result":)"),
          "the service can still reload");
}

void fuzz_config(Bytes bytes) {
  // The parser opens the key file, so its path must stay within the scratch directory.
  const std::string text = to_byte_string(bytes);
  if (text.find("_key_file") != std::string::npos && text.find_first_of("/\\") != std::string::npos)
    return;
  const auto parsed = try_parse<ConfigError>([&] { return parse_config(text, "madtun.toml"); });
  if (parsed) check_vfs(*parsed);
}

void fuzz_stored_vfs(Bytes bytes) {
  const auto records =
      try_parse<std::runtime_error>([&] { return parse_vf_records(to_byte_string(bytes)); });
  if (!records) return;
  static const Config file = parse_config(kConfig, "madtun.toml");
  Config merged = file;
  merged.identities = records->identities;
  merged = add_stored_vfs(std::move(merged), records->stored);
  check_vfs(merged);
  require(merged.vfs.size() + merged.invalid_vfs.size() == file.vfs.size() + records->stored.size(),
          "a stored VF runs or is set aside");
}

// The parsed state is also passed to a router, which decodes the records' bytes.
void fuzz_state(Bytes bytes) {
  const auto parsed =
      try_parse<std::runtime_error>([&] { return parse_state_json(to_byte_string(bytes)); });
  if (!parsed) return;
  for (const auto& [port, port_state] : *parsed) {
    PersistentState read_back;
    for (const Row& row : make_rows(port_state)) {
      const auto decoded_row = Row::from_columns(row.get_kind(), row.get_vf(), row.get_bytes());
      require(decoded_row.has_value(), "what is migrated can be read from the database");
      decoded_row->add_to(read_back);
    }
    require(read_back == port_state, "state is stored as it was read");
    RouterTestHarness harness({});
    harness.port_policy.own_cm = true;
    harness.restart({make_vf_policy("blue", kBlueGuid, {kBlue})}, port_state);
    harness.advance_clock(2s);
    harness.configure({});
    require(harness.get_router().save().connections.empty(), "no connection outlasts its VF");
  }
}

Seeds make_state_seeds() {
  RouterTestHarness harness({make_vf_policy("blue", kBlueGuid, {kBlue})});
  const RouterTestHarness::Guest guest = attach_cm_listener(harness, "blue");
  const Gid local_gid = make_alias_gid(kBlueGuid);
  harness.send(guest, make_lid_address(kPeerLid),
               make_cm_req(1, local_gid, kLocalLid, make_alias_gid(kPeerGuid), kBlue));
  harness.send(guest, make_lid_address(kSmLid),
               make_sa_request(UMAD_METHOD_SET, 0, InformInfo::make_wildcard(1, true)));
  harness.send(
      guest, make_lid_address(kSmLid),
      make_sa_request(UMAD_METHOD_SET, ServiceRecord::kIdentity,
                      ServiceRecord{.gid = local_gid, .pkey = kBlue, .service_lease = 60}));
  harness.respond_to(harness.pop_sent_mads().back());
  const PersistentState saved = harness.get_router().save();
  Json port{{"aliases", {{{"vf", "blue"}, {"guid", to_string(kBlueGuid)}, {"assigned", false}}}}};
  for (const auto& [vf, mad] : saved.requests)
    port["requests"].push_back({{"vf", vf}, {"bytes", to_hex(mad)}});
  for (const auto& [vf, bytes] : saved.connections)
    port["connections"].push_back({{"vf", vf}, {"bytes", to_hex(bytes)}});
  return {Json{{"version", 1}, {"ports", {{"mlx5_0/1", port}}}}.dump()};
}

}  // namespace madtun::fuzz
