#include "cli/apptainer.hpp"

#include <boost/algorithm/string.hpp>

#include "control/cdi.hpp"
#include "guest/vf_sockets.hpp"

namespace madtun {
namespace {

// Apptainer prefers the first variable, so setting it would hide the user's value of the second.
std::string get_user_binds() {
  for (const char* const name : {"APPTAINER_BIND", "SINGULARITY_BIND"}) {
    if (const char* const value = std::getenv(name)) return value;
  }
  return "";
}

}  // namespace

void add_apptainer_variables(Environment& environment, const std::vector<GuestVf>& vfs,
                             bool has_rdma_cm, const std::vector<std::string>& host_paths) {
  std::vector<std::string> binds;
  const auto add_bind = [&](const std::string& source, const std::string& destination) {
    binds.push_back(source + ":" + destination + ":ro");
  };
  add_bind(find_guest_library(has_rdma_cm ? kRdmaCmPreloadList : kUmadPreloadList),
           "/etc/ld.so.preload");
  add_bind(find_guest_library(kUmadLibrary), kContainerUmadLibrary);
  if (has_rdma_cm) add_bind(find_guest_library(kRdmaCmLibrary), kContainerRdmaCmLibrary);
  for (const std::string& path : host_paths) add_bind(path, path);
  for (const GuestVf& vf : vfs) add_bind(vf.socket.parent_path(), vf.socket.parent_path());
  // With --contain, a container has only the device nodes that are listed.
  for (const auto& [node, directory] : find_guest_adapters("/")) {
    const auto is_vf_adapter = [&](const GuestVf& vf) {
      return vf.adapter && vf.adapter->port.adapter_name == directory.filename();
    };
    if (std::ranges::any_of(vfs, is_vf_adapter)) binds.push_back("/dev/infiniband/" + node);
  }

  // The entries of an enclosing guest are replaced.
  std::string user_binds = get_user_binds();
  if (const char* const enclosing_binds = std::getenv("MADTUN_APPTAINER_BIND"))
    boost::erase_first(user_binds, enclosing_binds);
  boost::trim_if(user_binds, boost::is_any_of(","));
  const std::string text = environment["MADTUN_APPTAINER_BIND"] = boost::join(binds, ",");
  environment["APPTAINER_BIND"] = user_binds.empty() ? text : user_binds + "," + text;
  if (std::getenv("SINGULARITY_BIND") != nullptr)
    environment["SINGULARITY_BIND"] = environment["APPTAINER_BIND"];
  // Unlike other variables, this one is also passed with --cleanenv.
  environment[std::string("APPTAINERENV_") + kSocketVariable] = environment.at(kSocketVariable);
}

}  // namespace madtun
