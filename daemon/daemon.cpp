#include "daemon/daemon.hpp"

#include <malloc.h>

#include "config/value.hpp"
#include "daemon/reconcile/identity_sync.hpp"

namespace madtun {

Daemon::Daemon(EventLoop& loop, const Config& file_config, PortBackend backend)
    : runtime_lock_(file_config.runtime_dir, 0755),
      state_lock_(file_config.state_dir == file_config.runtime_dir
                      ? std::nullopt
                      : std::make_optional<DirectoryLock>(file_config.state_dir, 0700)),
      store_(loop, file_config.state_dir, get_state_lock()),
      vf_store_(file_config.state_dir, get_state_lock()),
      leases_(file_config.runtime_dir),
      tracer_(file_config.runtime_dir, size_t{file_config.history_mib} << 20),
      sysfs_(file_config.runtime_dir),
      waiting_clients_(loop),
      dependencies_{loop,         store_, tracer_,          audit_,
                    descriptors_, sysfs_, waiting_clients_, file_config.runtime_dir},
      ports_(dependencies_),
      functions_(loop, ports_),
      change_worker_(loop, "manager"),
      reconciler_(dependencies_, std::move(backend), ports_, functions_, change_worker_,
                  load_initial_config(file_config, vf_store_, store_, leases_)),
      change_queue_(loop, change_worker_, reconciler_, ports_, runtime_lock_, vf_store_, leases_) {
  // Disables glibc's fastbins, which are all consolidated in one call. After a command on thousands
  // of VFs, that call would take milliseconds on the routing thread.
  mallopt(M_MXFAST, 0);
  store_.set_recreated_handler([this] { change_queue_.restore_state_files(); });
}

PortSet::VfLocation Daemon::get_vf(const std::string& name, const VfScope& scope) const {
  const auto location = find_vf(name);
  if (location && scope.contains(location->vf.policy.instance)) return *location;
  if (scope.is_restricted())
    throw Failure(Failure::kNotFound, "this user owns no VF named " + quote_text(name));
  throw make_missing_vf_failure(get_config(), name);
}

}  // namespace madtun
