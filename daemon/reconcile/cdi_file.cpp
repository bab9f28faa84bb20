#include "daemon/reconcile/cdi_file.hpp"

#include <nlohmann/json.hpp>

#include <filesystem>

#include "control/cdi.hpp"
#include "daemon/runtime/log.hpp"
#include "os/files.hpp"

namespace madtun {
namespace {

void write_spec(const Config& config, const AdapterNames& adapters,
                std::vector<std::string>& warnings) {
  std::vector<CdiVf> vfs;
  for (const VfConfig& vf : config.vfs) {
    vfs.push_back({vf.policy.name, vf.policy.rdma_cm ? adapters.at(vf.policy.name) : ""});
  }
  const Json spec = make_cdi_spec(config.runtime_dir, vfs, warnings);
  make_directories(std::filesystem::path(config.cdi_file).parent_path());
  // A spec without a device is not valid.
  if (spec["devices"].empty()) return remove_file(config.cdi_file);
  replace_file(config.cdi_file, spec.dump(2) + "\n", 0600);  // It lists the names of all VFs.
}

}  // namespace

std::vector<std::string> update_cdi_file(const Config& config, const AdapterNames& adapters,
                                         const std::string& old_path) {
  std::vector<std::string> warnings;
  const auto try_step = [&](const auto& step) {
    try {
      step();
    } catch (const std::runtime_error& error) {
      warnings.push_back(std::string("cdi_file: ") + error.what());
    }
  };
  if (!old_path.empty() && old_path != config.cdi_file) try_step([&] { remove_file(old_path); });
  if (!config.cdi_file.empty()) try_step([&] { write_spec(config, adapters, warnings); });
  for (const std::string& warning : warnings) log_warning(warning);
  return warnings;
}

}  // namespace madtun
