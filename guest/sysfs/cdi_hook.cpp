// madtun-cdi-hook: gives a container its VFs in place of the host's devices.
//
// Each CDI device lists it as a createContainer hook. The runtime runs such a hook in the
// container's mount namespace, after the mounts are created and before pivot_root, and passes the
// container's state on standard input. The first instance finds the arguments of the others in the
// container's configuration, and handles all the VFs.
#include <nlohmann/json.hpp>

#include <fstream>
#include <iostream>

#include "control/cdi.hpp"
#include "guest/sysfs/container_preload.hpp"
#include "guest/sysfs/expose_vfs.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

void print_message(const std::string& text) {
  std::cerr << "madtun-cdi-hook: " << escape_control_characters(text) << '\n';
}

std::vector<GuestVf> list_container_vfs(const nlohmann::json& config) {
  std::vector<GuestVf> vfs;
  for (const auto& hook : config.value("/hooks/createContainer"_json_pointer, nlohmann::json())) {
    const auto args = hook.value("args", std::vector<std::string>());
    if (fs::path(hook.value("path", "")).filename() == fs::path(kCdiHook).filename() &&
        args.size() == 3 &&
        !std::ranges::contains(vfs, fs::path(args[2]), &GuestVf::socket_in_guest)) {
      vfs.push_back({args[1], args[2]});
    }
  }
  return vfs;
}

bool has_mount(const nlohmann::json& config, const std::string& destination) {
  return std::ranges::any_of(config.at("mounts"), [&](const nlohmann::json& mount) {
    return mount.value("destination", "") == destination;
  });
}

void run_hook(const GuestVf& own_vf) {
  const fs::path bundle = nlohmann::json::parse(std::cin).at("bundle").get<std::string>();
  const auto config = nlohmann::json::parse(std::ifstream(bundle / "config.json"));
  const fs::path root = fs::canonical(bundle / config.at("root").at("path").get<std::string>());
  std::vector<GuestVf> vfs = list_container_vfs(config);
  if (vfs.empty()) vfs.push_back(own_vf);
  if (vfs.front().socket != own_vf.socket) return;
  query_adapters(vfs);

  // A privileged container has all of the host's nodes. The kernel's CM remains for a container
  // that was given it for some other device.
  const bool has_rdma_cm = has_mount(config, kContainerRdmaCmLibrary);
  hide_device_nodes(root, [&](const std::string& node) {
    return node.starts_with("uverbs") || (node == "rdma_cm" && !has_rdma_cm);
  });
  try {
    std::ranges::for_each(expose_vfs(root, vfs), print_message);
  } catch (const std::runtime_error& error) {
    // Without sysfs, a container has only the VF in its variables, and only the spec's mounts.
    if (vfs.size() > 1) throw;
    return print_message(std::string("the VF is not in sysfs: ") + error.what());
  }
  merge_preload_lists(root, has_rdma_cm);
  replace_musl_library(root);
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr
        << "Usage: madtun-cdi-hook SOCKET_ON_HOST SOCKET_IN_CONTAINER <STATE\n"
           "The container runtime runs this hook, as specified by the output of `madtun cdi`.\n";
    return 2;
  }
  try {
    madtun::run_hook({argv[1], argv[2]});
    return 0;
  } catch (const std::exception& error) {
    madtun::print_message(error.what());
    return 1;  // The runtime reports the message, and does not start the container.
  }
}
