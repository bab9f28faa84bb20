// One libFuzzer program for all targets. MADTUN_FUZZ selects the target. If MADTUN_FUZZ_SEEDS is
// set, it only writes that target's seed corpus to that directory. Temporary files are created in
// the working directory.
#include <cstdio>
#include <random>

#include "tests/fuzz/fuzz.hpp"
#include "tests/unit/demux/router_test_harness.hpp"
#include "tests/unit/vectors.hpp"

namespace madtun::fuzz {
namespace {

Seeds read_captured_mads() {
  Seeds seeds;
  for (const char* file : {"real-mads.txt", "real-cm-mads.txt"}) {
    for (const Vector& vector : read_vectors(file))
      seeds.push_back(to_byte_string(vector.mad.bytes()));
  }
  return seeds;
}

// For the targets that decode their input as a sequence of operations.
Seeds make_random_seeds() {
  std::mt19937 random(1);
  Seeds seeds(100);
  for (std::string& seed : seeds) {
    seed.resize(random() % 512);
    for (char& byte : seed) byte = static_cast<char>(random() % 3 == 0 ? 0 : random());
  }
  return seeds;
}

// Three seeds: the example, the example with its settings uncommented, and the keys that it lacks.
Seeds make_config_seeds() {
  std::ifstream file(MADTUN_SOURCE_DIR "/systemd/madtun.toml");
  Seeds seeds(2);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("# ")) continue;
    if (!line.starts_with('#')) seeds[0] += line + '\n';
    seeds[1] += line.substr(line.starts_with('#') ? 1 : 0) + '\n';
  }
  seeds.push_back(R"(cdi_file = "cdi.json"
[port.a]
device = "rxe0"
own_cm = true
sa_key_file = "key"
[vf.web]
gids = ["198.51.100.10", "2001:db8::1"]
vlans = [100, 200]
[vf.db]
gids = ["198.51.100.11"]
vlan = 100
rate = "unlimited"
verbs = true
[vf.admin]
guid = "shared"
sa = "open"
diagnostics = "read"
)");
  return seeds;
}

Seeds make_request_seeds() {
  const auto make_request = [](const std::string& command, const std::string& extra_fields = "") {
    return R"({"command":")" + command + R"(","vf":"new")" + extra_fields + "}\n";
  };
  const std::string add_request =
      make_request("vf add", R"(,"settings":{"guid":"auto","pkeys":"0x8010"})");
  const std::string filter = R"(,"last":5,"filter":{"vf":"","class":3,"drops":true,"own":false})";
  const Mad query = make_sa_request(UMAD_METHOD_GET, 0, PathRecord());
  const std::string mad = R"(,"address":")" + to_hex(to_bytes(make_lid_address(kSmLid))) +
                          R"(","mad":")" + to_hex(query.bytes().first(sizeof(SaHeader))) + '"';
  Seeds seeds{make_request("vf set", R"(,"unset":"pkeys","settings":{"guid":"shared","rate":"9"})"),
              make_request("connections", R"(,"after":0)"),
              make_request("trace", filter),
              make_request("trace", filter + R"(,"past":true)"),
              make_request("closed connections"),
              make_request("explain", mad)};
  for (const char* command : {"status", "vf list", "vf show", "vf del", "reload", "groups",
                              "doctor", "stats", "vf export", "vf resume", "vf apply"}) {
    seeds.push_back(make_request(command));
  }
  for (size_t index = 0, count = seeds.size(); index < count; ++index) {
    seeds.push_back(add_request + seeds[index]);
    seeds[index].replace(seeds[index].find("new"), 3, "blue");
  }
  return seeds;
}

Seeds make_stored_vfs_seeds() {
  return {R"({"version":1,"vfs":[{"name":"a","settings":{"guid":"0x0002c903aa000002",)"
          R"("pkeys":"0x8010,0x7fff","classes":"cm,0x32","rate":"100","sa":"open"}},)"
          R"({"name":"b","settings":{"gids":"10.0.0.1","vlans":"5,6","owner":"0:0"}}]})"};
}

struct Target {
  std::string_view name;
  void (*run)(Bytes);
  Seeds (*make_seeds)();
};

constexpr Target kTargets[] = {
    {"tunnel", fuzz_tunnel, make_tunnel_seeds},
    {"ring", fuzz_ring, make_random_seeds},
    {"framing", fuzz_framing, make_framing_seeds},
    {"wire", fuzz_wire, read_captured_mads},
    {"sa_table", fuzz_sa_table, read_captured_mads},
    {"router", fuzz_router, make_router_seeds},
    {"neighbor", fuzz_neighbor, make_neighbor_seeds},
    {"control", fuzz_control, make_request_seeds},
    {"config", fuzz_config, make_config_seeds},
    {"state", fuzz_state, make_state_seeds},
    {"stored_vfs", fuzz_stored_vfs, make_stored_vfs_seeds},
    {"ucma", fuzz_ucma, make_ucma_seeds},
};

const Target& get_selected_target() {
  const char* const name = std::getenv("MADTUN_FUZZ");
  for (const Target& target : kTargets) {
    if (name != nullptr && target.name == name) return target;
  }
  std::fputs("fuzz: MADTUN_FUZZ must be the name of a target; scripts/fuzz lists them\n", stderr);
  std::exit(2);
}

}  // namespace

void require(bool condition, const char* description) {
  if (condition) return;
  std::fprintf(stderr, "invariant violated: %s\n", description);
  std::abort();
}

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const Target& target = get_selected_target();
  const char* const directory = std::getenv("MADTUN_FUZZ_SEEDS");
  if (directory == nullptr) return 0;
  size_t seed_index = 0;
  for (const std::string& seed : target.make_seeds()) {
    std::ofstream file(directory + ("/seed-" + std::to_string(++seed_index)));
    require((file << seed).flush().good(), "seeds can be written");
  }
  std::exit(0);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Target& target = get_selected_target();
  target.run({data, size});
  return 0;
}

}  // namespace madtun::fuzz
