// Maintains a copy of each VF's sysfs files beside its socket, for containers and `madtun exec`.
//
// Each file uses a page of memory, so a VF has none until a guest first attaches. A dedicated
// thread writes them. Queued requests for one VF are coalesced into the latest. Only the users who
// may connect to the socket can read the files.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "config/owner.hpp"
#include "daemon/port/sysfs_guard.hpp"
#include "daemon/runtime/job_thread.hpp"
#include "demux/vf/vf.hpp"

namespace madtun {

class SysfsWriter {
 public:
  explicit SysfsWriter(std::string runtime_dir) : runtime_dir_(std::move(runtime_dir)) {}
  // Keeps the files, because containers link to them. guard_ sets their port state to DOWN.
  ~SysfsWriter() { thread_.cancel(); }

  // These two never block on a file. refresh_files() has no effect on a VF that has no files.
  void create_files(const Vf& vf) { post_request(vf, true); }
  void refresh_files(const Vf& vf) { post_request(vf, false); }
  // If `owner` is new, blocks until the VF's existing files have its permissions.
  void set_owner(const std::string& vf, const Owner& owner);
  // Blocks until the files are removed.
  void remove_files(const std::string& vf);

 private:
  struct Request {
    Port view;
    bool should_create = false;
  };

  void post_request(const Vf& vf, bool should_create);
  void process_request(const std::string& vf);
  void write_files(const std::string& vf, const Request& request, const Owner& owner);

  std::string runtime_dir_;
  SysfsGuard guard_{runtime_dir_};
  std::mutex files_mutex_;  // Guards the next two members. Lock it before requests_mutex_.
  std::map<std::string, Port> written_views_;  // By VF name.
  std::set<std::string> failing_vfs_;          // The VFs whose last write failed.
  std::mutex requests_mutex_;                  // Guards the next two members.
  std::map<std::string, Request> requests_;
  std::map<std::string, Owner> owners_;
  JobThread thread_{"sysfs"};  // It has a job for each entry of requests_.
};

}  // namespace madtun
