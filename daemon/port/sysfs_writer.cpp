#include "daemon/port/sysfs_writer.hpp"

#include "control/protocol.hpp"
#include "daemon/port/private_directory.hpp"
#include "daemon/runtime/log.hpp"
#include "guest/sysfs/device_tree.hpp"

namespace madtun {

void SysfsWriter::post_request(const Vf& vf, bool should_create) {
  const std::scoped_lock lock(requests_mutex_);
  const auto [it, is_new] = requests_.try_emplace(vf.policy.name);
  it->second = {vf.view, it->second.should_create || should_create};
  if (is_new) thread_.post([this, name = vf.policy.name] { process_request(name); });
}

void SysfsWriter::set_owner(const std::string& vf, const Owner& owner) {
  {
    const std::scoped_lock lock(requests_mutex_);
    const auto [it, is_new] = owners_.try_emplace(vf, owner);
    if (is_new || std::exchange(it->second, owner) == owner) return;
  }
  process_request(vf);
}

void SysfsWriter::remove_files(const std::string& vf) {
  const std::scoped_lock files_lock(files_mutex_);
  {
    const std::scoped_lock lock(requests_mutex_);
    requests_.erase(vf);
    owners_.erase(vf);
  }
  written_views_.erase(vf);
  failing_vfs_.erase(vf);
  VfTree(get_vf_socket_path(runtime_dir_, vf)).remove();
}

// The request is dequeued with files_mutex_ held, so that no write follows remove_files(). Without
// a request, only the permissions are updated.
void SysfsWriter::process_request(const std::string& vf) {
  const std::scoped_lock files_lock(files_mutex_);
  std::unique_lock lock(requests_mutex_);
  const auto node = requests_.extract(vf);
  const Owner owner = owners_.contains(vf) ? owners_.at(vf) : Owner();
  lock.unlock();
  if (node) return write_files(vf, node.mapped(), owner);
  if (written_views_.contains(vf)) write_files(vf, {written_views_.at(vf)}, owner);
}

void SysfsWriter::write_files(const std::string& vf, const Request& request, const Owner& owner) {
  const VfTree tree(get_vf_socket_path(runtime_dir_, vf));
  const auto written = written_views_.find(vf);
  const bool is_current = written != written_views_.end() && written->second == request.view;
  const bool is_private = is_private_directory(tree.get_directory(), owner);
  if (tree.exists() ? is_current && is_private : !request.should_create) return;
  try {
    // The tree is replaced, because a previous reader may have one of its directories open.
    if (!is_private) {
      tree.remove();
      create_private_directory(tree.get_directory(), owner);
    }
    tree.write(request.view);
    written_views_[vf] = request.view;
    failing_vfs_.erase(vf);
  } catch (const std::runtime_error& error) {
    // Logged once, because a guest can trigger any number of retries.
    if (!failing_vfs_.insert(vf).second) return;
    log_warning("vf " + vf + ": its guests' sysfs files are out of date: " + error.what());
  }
}

}  // namespace madtun
