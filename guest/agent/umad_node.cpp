#include "guest/agent/umad_node.hpp"

#define FUSE_USE_VERSION 31
#include <cuse_lowlevel.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "guest/agent/caller_buffer.hpp"
#include "guest/umad/process.hpp"
#include "mad/mad.hpp"
#include "os/thread.hpp"

namespace madtun {
namespace {

// ib_user_mad_reg_req and ib_user_mad_reg_req2. The kernel's header cannot be included beside
// libibumad's.
struct RegisterRequest {
  uint32_t id;
  std::array<uint8_t, 16> methods;
  uint8_t qp, mgmt_class, class_version;
  std::array<uint8_t, 3> oui;
  uint8_t rmpp_version;
};

struct RegisterRequest2 {
  uint32_t id, qp;
  uint8_t mgmt_class, class_version;
  uint32_t flags;
  std::array<uint64_t, 2> methods;
  uint32_t oui;
  uint8_t rmpp_version;
};

constexpr unsigned kRegister = _IOWR(IB_IOCTL_MAGIC, 1, RegisterRequest);
constexpr unsigned kRegister2 = _IOWR(IB_IOCTL_MAGIC, 4, RegisterRequest2);

umad_reg_attr to_reg_attr(const RegisterRequest& request) {
  umad_reg_attr attributes{request.mgmt_class, request.class_version};
  std::memcpy(attributes.method_mask, request.methods.data(), request.methods.size());
  attributes.oui = request.oui[0] << 16 | request.oui[1] << 8 | request.oui[2];
  attributes.rmpp_version = request.rmpp_version;
  return attributes;
}

umad_reg_attr to_reg_attr(const RegisterRequest2& request) {
  return {request.mgmt_class, request.class_version,
          request.flags,      {request.methods[0], request.methods[1]},
          request.oui,        request.rmpp_version};
}

void reply_error(fuse_req_t call, int error) { fuse_reply_err(call, error); }

template <class Request>
void add_agent(fuse_req_t call, int port, const void* argument) {
  Request request{};
  std::memcpy(&request, argument, sizeof request);
  umad_reg_attr attributes = to_reg_attr(request);
  if (const int error = umad_register2(port, &attributes, &request.id))
    return reply_error(call, error);
  fuse_reply_ioctl(call, 0, &request, sizeof request);
}

struct File {
  struct PendingRead {
    fuse_req_t call;
    size_t size;
  };

  // Returns false if no message is queued.
  bool try_read(PendingRead read);
  void reply_from_offset(PendingRead read, size_t offset) const;

  int port = -1;
  bool has_pkey_layout = false;  // The old header, without a P_Key index, is unsupported.
  std::vector<uint8_t> message;  // The last message that was read.
  std::deque<PendingRead> blocked_reads;
  fuse_pollhandle* poll_handle = nullptr;
};

void File::reply_from_offset(PendingRead read, size_t offset) const {
  const Bytes remaining = Bytes(message).subspan(std::min(offset, message.size()));
  fuse_reply_buf(read.call, reinterpret_cast<const char*>(remaining.data()),
                 std::min(remaining.size(), read.size));
}

bool File::try_read(PendingRead read) {
  const auto receive = [this](size_t capacity) {
    int length = static_cast<int>(std::min<size_t>(capacity, INT32_MAX) - umad_size());
    message.assign(umad_size() + length, 0);
    const int result = umad_recv(port, message.data(), &length, 0);
    if (result >= 0) message.resize(umad_size() + length);
    return result;
  };
  int result = receive(std::max(read.size, umad_size()));
  if (result == -EAGAIN) return false;
  if (result == -ENOSPC) {
    const size_t required_size = reinterpret_cast<const ib_user_mad*>(message.data())->length;
    const auto buffer = CallerBuffer::find(fuse_req_ctx(read.call)->pid);
    if (buffer && buffer->size >= required_size) {
      result = receive(required_size);
    } else if (!buffer || !buffer->write(Bytes(message).first(umad_size() + kMadSize))) {
      receive(required_size);  // Drops it: without its length, the caller would retry forever.
      result = -EIO;
    }
  }
  result >= 0 ? reply_from_offset(read, 0) : reply_error(read.call, -result);
  return true;
}

}  // namespace

struct UmadNode::Server {
  static Server& get_server(fuse_req_t call) {
    return *static_cast<Server*>(fuse_req_userdata(call));
  }
  static File& get_file(fuse_req_t call, const fuse_file_info* info) {
    return get_server(call).files.at(info->fh);
  }

  static void open(fuse_req_t call, fuse_file_info* info) {
    const int port = call_from_c([&] { return open_port(*get_server(call).device); });
    if (port < 0) return reply_error(call, -port);
    info->fh = port;
    info->nonseekable = 1;
    get_server(call).files[info->fh].port = umad_get_fd(port);
    fuse_reply_open(call, info);
  }

  static void release(fuse_req_t call, fuse_file_info* info) {
    const File file = std::move(get_server(call).files.extract(info->fh).mapped());
    if (file.poll_handle != nullptr) fuse_pollhandle_destroy(file.poll_handle);
    umad_close_port(file.port);
    fuse_reply_err(call, 0);  // Zero means success.
  }

  static void read(fuse_req_t call, size_t size, off_t offset, fuse_file_info* info) {
    File& file = get_file(call, info);
    if (!file.has_pkey_layout) return reply_error(call, EINVAL);
    // CUSE splits a large read, and the later parts continue the same message.
    if (offset > 0) return file.reply_from_offset({call, size}, offset);
    if (file.try_read({call, size})) return;
    if ((info->flags & O_NONBLOCK) != 0) return reply_error(call, EAGAIN);
    file.blocked_reads.push_back({call, size});
  }

  static void write(fuse_req_t call, const char* data, size_t size, off_t /*offset*/,
                    fuse_file_info* info) {
    const File& file = get_file(call, info);
    if (!file.has_pkey_layout || size < umad_size()) return reply_error(call, EINVAL);
    std::vector<char> buffer(data, data + size);
    const ib_user_mad& header = *reinterpret_cast<const ib_user_mad*>(buffer.data());
    const int result =
        umad_send(file.port, static_cast<int>(header.agent_id), buffer.data(),
                  static_cast<int>(size - umad_size()), static_cast<int>(header.timeout_ms),
                  static_cast<int>(header.retries));
    if (result < 0) return reply_error(call, errno);
    fuse_reply_write(call, size);
  }

  static void poll(fuse_req_t call, fuse_file_info* info, fuse_pollhandle* poll_handle) {
    File& file = get_file(call, info);
    if (poll_handle != nullptr) std::swap(file.poll_handle, poll_handle);
    if (poll_handle != nullptr) fuse_pollhandle_destroy(poll_handle);
    fuse_reply_poll(call, umad_poll(file.port, 0) == 0 ? POLLIN | POLLOUT : POLLOUT);
  }

  static void ioctl(fuse_req_t call, int number, void* /*address*/, fuse_file_info* info,
                    unsigned /*flags*/, const void* argument, size_t /*size*/,
                    size_t /*reply_size*/) {
    File& file = get_file(call, info);
    const auto command = static_cast<unsigned>(number);
    file.has_pkey_layout |= command == IB_USER_MAD_ENABLE_PKEY || command == kRegister2;
    if (command == kRegister) return add_agent<RegisterRequest>(call, file.port, argument);
    if (command == kRegister2) return add_agent<RegisterRequest2>(call, file.port, argument);
    if (command == IB_USER_MAD_UNREGISTER_AGENT) {
      int agent = 0;
      std::memcpy(&agent, argument, sizeof agent);
      if (umad_unregister(file.port, agent) < 0) return reply_error(call, errno);
    } else if (command != IB_USER_MAD_ENABLE_PKEY) {
      return reply_error(call, ENOTTY);
    }
    fuse_reply_ioctl(call, 0, nullptr, 0);
  }

  ~Server() {
    if (session != nullptr) fuse_session_destroy(session);
    std::free(request.mem);
  }

  bool process_request() {
    const int size = fuse_session_receive_buf(session, &request);
    if (size > 0) fuse_session_process_buf(session, &request);
    return size > 0 || size == -EINTR || size == -EAGAIN;
  }

  void run(int stop) {
    for (;;) {
      std::vector<pollfd> fds{{stop, POLLIN, 0}, {fuse_session_fd(session), POLLIN, 0}};
      for (const auto& [handle, file] : files) {
        if (file.poll_handle != nullptr || !file.blocked_reads.empty())
          fds.push_back({file.port, POLLIN, 0});
      }
      ::poll(fds.data(), fds.size(), -1);
      for (const pollfd& ready : std::span(fds).subspan(2)) {
        if (ready.revents == 0) continue;
        File& file = files.at(ready.fd);
        while (!file.blocked_reads.empty() && file.try_read(file.blocked_reads.front()))
          file.blocked_reads.pop_front();
        if (file.poll_handle == nullptr) continue;
        fuse_lowlevel_notify_poll(file.poll_handle);
        fuse_pollhandle_destroy(std::exchange(file.poll_handle, nullptr));
      }
      if (fds[0].revents != 0 || (fds[1].revents != 0 && !process_request())) return;
      for (auto& [handle, file] : files) {
        std::erase_if(file.blocked_reads, [](const File::PendingRead& read) {
          if (fuse_req_interrupted(read.call) == 0) return false;
          reply_error(read.call, EINTR);
          return true;
        });
      }
    }
  }

  Device* device = nullptr;
  fuse_session* session = nullptr;
  fuse_buf request{};
  std::map<uint64_t, File> files;
};

UmadNode::UmadNode(const std::string& name, const std::string& socket)
    : server_(std::make_unique<Server>()) {
  server_->device = &get_device(socket);
  Fd cuse(::open("/dev/cuse", O_RDWR | O_CLOEXEC), "cannot open /dev/cuse (run: modprobe cuse)");
  const std::string node = "infiniband/" + name, device = "DEVNAME=" + node;
  const char* properties = device.c_str();
  const cuse_info info{.dev_info_argc = 1, .dev_info_argv = &properties};
  const cuse_lowlevel_ops operations{.open = Server::open,
                                     .read = Server::read,
                                     .write = Server::write,
                                     .release = Server::release,
                                     .ioctl = Server::ioctl,
                                     .poll = Server::poll};
  std::string program = "madtun-agent";
  char* argument = program.data();
  fuse_args arguments{1, &argument, 0};
  server_->session = cuse_lowlevel_new(&arguments, &info, &operations, server_.get());
  fuse_opt_free_args(&arguments);
  // A mount point of the form /dev/fd/N passes an open descriptor to libfuse.
  const std::string mount_point = "/dev/fd/" + std::to_string(cuse.release());
  if (server_->session == nullptr ||
      fuse_session_mount(server_->session, mount_point.c_str()) != 0 ||
      !server_->process_request() || access(("/dev/" + node).c_str(), F_OK) != 0) {
    throw std::runtime_error("cannot create /dev/" + node + "; is another agent running?");
  }
  thread_ = start_thread("cuse", [this] { server_->run(stop_.get_fd()); });
}

UmadNode::~UmadNode() {
  stop_.raise();
  thread_.join();
}

}  // namespace madtun
